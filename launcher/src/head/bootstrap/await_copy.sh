build=$2; asked=;
while :; do
for base in "$home_cache" "$temporary_cache" "$memory_cache"; do
is_private && fits "$base/$build/rsrun" && exec "$base/$build/rsrun" --agent-of-head "$3";
done;
[ "$asked" ] || echo @rsrun-send >&2;
asked=yes; sleep 0.2;
done
