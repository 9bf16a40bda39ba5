//! A headless Chromium (`CHROMIUM_BIN`, or the one on the path), driven through its DevTools protocol on a pipe.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Pgpin, Scratch, eventually};

/// Widths and heights, in CSS pixels.
pub const DESKTOP: (u32, u32) = (1280, 900);
pub const PHONE: (u32, u32) = (375, 700);

pub struct Browser {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    session: Option<String>,
    calls: u64,
    /// What the page's policy has refused, and what its script has thrown.
    complaints: Vec<Value>,
    _profile: Scratch,
}

impl Browser {
    /// This can take a minute on a busy machine, so it comes before a scene that a timeout would end.
    pub fn start() -> Self {
        let profile = Scratch::new();
        // Chromium reads commands from descriptor 3, and answers on descriptor 4.
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"]);
        command.arg(env::var_os("CHROMIUM_BIN").unwrap_or_else(|| "chromium".into()));
        command.args(["--headless", "--disable-gpu", "--no-first-run", "--remote-debugging-pipe", "--disable-quic"]);
        command.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        if nix::unistd::geteuid().is_root() {
            command.arg("--no-sandbox");
        }
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("Chromium");
        let (input, output) = (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()));
        let mut browser =
            Self { process, input, output, session: None, calls: 0, complaints: Vec::new(), _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].clone();
        let session = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = session["sessionId"].as_str().map(String::from);
        browser.call("Log.enable", json!({}));
        browser.call("Runtime.enable", json!({}));
        browser.emulate(DESKTOP, "light");
        browser
    }

    pub fn emulate(&mut self, (width, height): (u32, u32), color_scheme: &str) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics);
        let features = json!([{"name": "prefers-color-scheme", "value": color_scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// Opens a path of pgpin's HTTP port.
    pub fn open(&mut self, pgpin: &Pgpin, path: &str) {
        self.navigate(&format!("location.href = 'http://127.0.0.1:{}{path}'", pgpin.http_port));
    }

    /// Runs a script that leads to another page, and waits until that has loaded.
    pub fn navigate(&mut self, script: &str) {
        self.eval(&format!("window.isOld = true; {script}"));
        let check = json!({"expression": "!window.isOld && document.readyState === 'complete'"});
        eventually("the page", || {
            self.try_call("Runtime.evaluate", check.clone())["result"]["result"]["value"] == true
        });
        assert!(self.complaints.is_empty(), "{:#?}", self.complaints);
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        let outcome = self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        assert!(outcome["exceptionDetails"].is_null(), "{outcome:#}");
        outcome["result"]["value"].clone()
    }

    /// What a reader sees in each element that matches, with single spaces.
    #[track_caller]
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})].filter(it => it.checkVisibility())", json!(selector));
        serde_json::from_value(self.eval(&format!(r"{all}.map(it => it.innerText.replace(/\s+/g, ' ').trim())")))
            .unwrap()
    }

    #[track_caller]
    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let answer = self.try_call(method, params);
        assert!(answer["error"].is_null(), "{method}: {answer}");
        answer["result"].clone()
    }

    fn try_call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = json!(session);
        }
        write!(self.input, "{request}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.output.read_until(0, &mut message).unwrap();
            let message: Value = serde_json::from_slice(message.strip_suffix(&[0]).expect("Chromium exited")).unwrap();
            if message["id"] == self.calls {
                return message;
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["source"] == "security" {
                self.complaints.push(message);
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = write!(self.input, "{}\0", json!({"id": 0, "method": "Browser.close"}));
        let _ = self.process.wait();
    }
}
