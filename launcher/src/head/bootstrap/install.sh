read -r binary; read -r build; read -r size; read -r signals;
start() { [ "$signals" = none ] && exec cat >/dev/null; echo; echo @rsrun-ready; exec "$1" --agent-of-head "$signals"; };
fits "$binary" && start "$binary";
usable=;
for base in "$home_cache" "$temporary_cache" "$memory_cache"; do
(umask 077; mkdir -p "$base") 2>/dev/null && is_private || continue;
cache=$base/$build;
fits "$cache/rsrun" && start "$cache/rsrun";
draft=$(umask 077; exec 2>/dev/null; mkdir -p "$cache" && mktemp "$cache/draft.XXXXXX") || continue;
chmod 700 "$draft" && [ -x "$draft" ] && usable=yes && break;
rm -f "$draft";
done;
[ "$usable" ] || { echo "no private directory here can hold a program: install rsrun at $binary" >&2; exit 1; };
echo; echo @rsrun-send;
head -c "$size" >"$draft" && "$draft" --version >/dev/null </dev/null || { rm -f "$draft"; exit 1; };
fits "$cache/rsrun" && rm -f "$draft" || mv -f "$draft" "$cache/rsrun";
start "$cache/rsrun"
