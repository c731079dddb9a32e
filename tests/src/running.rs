//! A command that runs while its test goes on.

use std::io::{BufRead, BufReader, Lines, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

use crate::Output;

/// Sends a signal, such as `TERM`, to a process that a test has started.
pub fn signal(process: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().expect("sh runs").success());
}

/// It is killed when it is dropped, so that no failing test leaves it behind.
pub struct Running {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub(crate) fn start(mut command: Command) -> Self {
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("fp8 starts");
        Self { stdout: BufReader::new(child.stdout.take().expect("a pipe")).lines(), child }
    }

    /// Waits for its next line of JSON.
    #[track_caller]
    pub fn next_result(&mut self) -> Value {
        let Some(result) = self.try_next_result() else { panic!("it has ended: {}", self.stderr()) };
        result
    }

    /// The same, unless it ends first.
    pub fn try_next_result(&mut self) -> Option<Value> {
        let line = self.stdout.next()?.expect("UTF-8");
        Some(serde_json::from_str(&line).expect(&line))
    }

    /// Sends it a signal, such as `TERM`.
    pub fn signal(&self, name: &str) {
        signal(self.child.id(), name);
    }

    /// Waits, however slow the machine is, for something that it must do before it ends.
    #[track_caller]
    pub fn wait_until(&mut self, has_happened: impl Fn() -> bool) {
        while !has_happened() {
            assert!(self.child.try_wait().expect("a child").is_none(), "it has ended: {}", self.stderr());
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    /// The most bytes of memory that it has held, as Linux tells.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("Linux");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok());
        peak.map(|kibibytes: u64| kibibytes << 10).expect("a peak")
    }

    /// Waits for its end, checks its status, and returns its remaining lines of JSON.
    #[track_caller]
    pub fn exits(self, status: i32) -> Vec<Value> {
        crate::json_lines(&self.ends(status).stdout)
    }

    /// The same, for the rest of all that it prints.
    #[track_caller]
    pub fn ends(mut self, status: i32) -> Output {
        let stdout = self.stdout.by_ref().map(|line| line.expect("UTF-8") + "\n").collect();
        let stderr = self.stderr();
        assert_eq!(self.child.wait().expect("a status").code(), Some(status), "{stderr}");
        Output { stdout, stderr }
    }

    /// Sends it SIGKILL, and returns what it had said.
    pub fn kill(mut self) -> String {
        self.child.kill().expect("a child");
        self.stderr()
    }

    fn stderr(&mut self) -> String {
        let mut text = String::new();
        self.child.stderr.take().expect("a pipe").read_to_string(&mut text).expect("UTF-8");
        text
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
