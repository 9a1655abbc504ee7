home_cache=${XDG_CACHE_HOME:-$HOME/.cache}/rsrun;
temporary_cache=${TMPDIR:-/tmp}/rsrun-$(id -u);
memory_cache=/dev/shm/rsrun-$(id -u);
fits() { [ "$("$1" --version 2>/dev/null </dev/null)" = "rsrun $build" ]; };
is_private() { base=$(cd "$base" 2>/dev/null && pwd -P) && [ -O "$base" ] && [ -z "$(find "$base" -maxdepth 0 -perm /022)" ]; };
