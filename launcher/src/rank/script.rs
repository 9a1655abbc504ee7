//! Notices that Python cannot run what the user has named, and says how to run it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::StartError;
use crate::config::Options;
use crate::os::vars::{Vars, on_path};

const HEAD_BYTES: u64 = 4096;

/// `argv` is a rank's.
pub fn check(argv: &[OsString], options: &Options, vars: &Vars) -> Result<(), StartError> {
    let is_script = options.run_path || !options.no_python && !options.module;
    let script = Path::new(&argv[argv.len() - options.command.len()]);
    // A wrapper in Python's place may see other files, or take other programs.
    let interpreter = on_path(Path::new(&argv[0]), vars).unwrap_or(argv[0].clone().into());
    let is_wrapped = !is_named_python(&interpreter) || head(&interpreter).is_ok_and(|text| text.starts_with("#!"));
    let name = script.display().to_string();
    if !is_script || is_wrapped || name.starts_with('-') {
        return Ok(());
    }
    let no_python = format!("hint: to run a program that is not Python, give --no-python before {name}");
    let no_interpreter = format!("hint: leave out {name}: rsrun starts Python itself, and PYTHON_EXEC says which");
    match head(script) {
        Ok(text) if is_other_program(script, &text) => {
            let hint = if is_named_python(script) { no_interpreter } else { no_python };
            Err(StartError { code: 126, message: format!("cannot run {name}: it is not a Python script\n{hint}") })
        }
        Err(error) if error.kind() == ErrorKind::NotFound && !is_in_archive(script) => {
            let hint = match script.extension().is_some_and(|extension| extension == "py") || name.contains('/') {
                false if is_named_python(script) => no_interpreter,
                false if on_path(script, vars).is_some() => no_python,
                false => format!("hint: to run a module, give -m before {name}; rsrun --help lists the subcommands"),
                true => {
                    format!("hint: the working directory is {}", std::env::current_dir().unwrap_or_default().display())
                }
            };
            Err(StartError { code: 127, message: format!("cannot run {name}: there is no such file\n{hint}") })
        }
        _ => Ok(()),
    }
}

/// Empty for a directory or a pipe, which must not be read here.
fn head(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if path.metadata()?.is_file() {
        File::open(path)?.take(HEAD_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn is_named_python(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.strip_prefix("python").is_some_and(|version| version.chars().all(|letter| "0123456789.t".contains(letter)))
}

fn is_in_archive(script: &Path) -> bool {
    script.ancestors().any(Path::is_file)
}

fn is_other_program(script: &Path, head: &str) -> bool {
    let shebang = head.lines().next().and_then(|line| line.strip_prefix("#!"));
    let is_shell = |word: &str| matches!(word.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh" | "ksh"));
    let extension = script.extension().unwrap_or_default();
    let is_for_a_shell = shebang.map_or(extension == "sh", |line| line.split_whitespace().any(is_shell));
    // Scripts that pip installs under a long path are both: their shell part is a Python string.
    let is_both =
        head.lines().any(|line| line.starts_with(['"', '\'']) && (line.contains("exec") || line.contains(':')));
    head.starts_with("\x7fELF") || is_for_a_shell && extension != "py" && !is_both
}
