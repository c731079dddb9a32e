//! A command that runs while its test goes on.

use std::io::{BufRead, BufReader, Lines, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

/// It is killed when it is dropped, so that no failing test leaves it behind.
pub struct Running {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub(crate) fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("fp8 starts");
        Self { stdout: BufReader::new(child.stdout.take().expect("a pipe")).lines(), child }
    }

    /// Waits for its next line of JSON.
    #[track_caller]
    pub fn next_result(&mut self) -> Value {
        let Some(Ok(line)) = self.stdout.next() else { panic!("it has ended: {}", self.stderr()) };
        serde_json::from_str(&line).expect(&line)
    }

    /// Sends it a signal, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let line = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &line]).status().expect("sh runs").success());
    }

    /// The most bytes of memory that it has held, as Linux tells.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("Linux");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok());
        peak.map(|kibibytes: u64| kibibytes << 10).expect("a peak")
    }

    /// Waits for its end, checks its status, and returns its remaining lines of JSON.
    #[track_caller]
    pub fn exits(mut self, status: i32) -> Vec<Value> {
        let lines: String = self.stdout.by_ref().map(|line| line.expect("UTF-8") + "\n").collect();
        let stderr = self.stderr();
        assert_eq!(self.child.wait().expect("a status").code(), Some(status), "{stderr}");
        crate::json_lines(&lines)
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
