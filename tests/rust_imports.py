"""Which files of a crate use which. It reads paths as text, which is enough for code that rustfmt has laid out."""

import re

PATH = re.compile(r"(?<![\w:])(?:\w+::)+(?:\w+|\*)")


def imports(source_directory):
    """Maps each module, as a tuple of names, to the modules that define what it uses. Tests are left out."""
    sources = {}
    for file in source_directory.rglob("*.rs"):
        names = file.relative_to(source_directory).with_suffix("").parts
        if "tests" not in names:
            code = re.split(r"#\[cfg\(test\)\]\nmod tests \{", file.read_text())[0]
            sources[names[:-1] if names[-1] in ("mod", "lib", "main") else names] = re.sub(r"//.*", "", code)

    def absolute(module, path):
        first, *rest = path
        if first == "crate":
            return tuple(rest)
        if first in ("self", "super"):
            outer = module[:-1] if first == "super" else module
            return absolute(outer, rest) if rest[:1] == ["super"] else (*outer, *rest)
        return (*module, *path) if (*module, first) in sources else None

    def uses(code, pattern):
        return [path for tree in re.findall(pattern, code) for path in flatten(tree)]

    reexports = {
        (*module, path[-1]): target
        for module, code in sources.items()
        for path in uses(code, r"pub(?:\(\w+\))? use ([^;]+);")
        if (target := absolute(module, path))
    }

    def home(path):
        module = max((known for known in sources if path[: len(known)] == known), key=len)
        target = reexports.get(path[: len(module) + 1])
        return home(target) if target else module

    def used_by(module, code):
        inline = [path.split("::") for path in PATH.findall(re.sub(r"\buse [^;]+;", "", code))]
        paths = [absolute(module, path) for path in uses(code, r"(?m)^\s*use ([^;]+);") + inline]
        return {home(path) for path in paths if path} - {module}

    return {module: used_by(module, code) for module, code in sources.items()}


def flatten(tree):
    """The paths of a `use` tree, as lists of names."""
    paths, prefixes, path = [], [[]], []
    for token in [*re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ",}":
            paths += [prefixes[-1] + [name for name in path if path != ["self"]]] if path else []
            prefixes = prefixes[:-1] if token == "}" else prefixes
        path = [] if token in "{,}" else [*path, token]
    return paths
