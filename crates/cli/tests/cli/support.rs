//! What the tests of every command share.

use std::process::Command;

/// The binary, with none of the caller's table settings.
pub fn tilehone() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilehone"));
    for name in ["TABLES", "STRICT", "RECORD", "DISABLE", "LOG", "BF16_TOKENS", "BF16_EXPERTS"] {
        command.env_remove(format!("TILEHONE_{name}"));
    }
    command
}

/// A finished command.
#[derive(Debug)]
pub struct Ran {
    /// The exit status, or -1 after a signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Asserts the exit status, and shows both streams if it differs.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }
}

/// Runs `command` to its end.
pub fn run(command: &mut Command) -> Ran {
    let output = command.output().expect("the binary starts");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { status: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}
