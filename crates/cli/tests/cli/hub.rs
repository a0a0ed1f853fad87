//! Models by their Hugging Face names: from the cache, or from a mock of the Hub that each test starts on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};

use tempfile::{TempDir, tempdir};

use crate::shapes::{CONFIG, GEMMS};
use crate::support::{run, tilehone};

/// A home folder, and a Hub that records the head of each request.
struct Hub {
    home: TempDir,
    endpoint: String,
    requests: Receiver<String>,
}

fn reply(mut stream: &TcpStream, status: &str, body: &str) {
    let _ = write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
}

/// Serves a repository that has nothing but a config.
fn only_config(request: &str, stream: &TcpStream) {
    if request.contains("/config.json ") { reply(stream, "200 OK", CONFIG) } else { reply(stream, "404 Not Found", "") }
}

impl Hub {
    fn start(answer: impl Fn(&str, &TcpStream) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = mpsc::channel();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let _ = sender.send(request.clone());
                answer(&request, &stream);
            }
        });
        Self { home: tempdir().unwrap(), endpoint, requests }
    }

    /// The command, with none of the caller's settings, tokens or proxies.
    fn shapes(&self, arguments: &str) -> Command {
        let mut command = tilehone();
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.endpoint);
        command.current_dir(&self.home).arg("shapes").args(arguments.split(' '));
        command
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn requests(&self) -> Vec<String> {
        self.requests.try_iter().collect()
    }
}

#[test]
fn a_name_is_found_in_the_cache_wherever_the_variables_put_it() {
    let hub = Hub::start(only_config);
    hub.write("hf/hub/models--owner--tiny/refs/refs/pr/1", "abc");
    hub.write("hf/hub/models--owner--tiny/snapshots/abc/config.json", CONFIG);
    hub.write("hf/hub/models--owner--tiny/.no_exist/abc/hf_quant_config.json", "");
    for (variable, value) in [("HF_HOME", "~/hf"), ("HF_HOME", "$HOME/hf"), ("HF_HUB_CACHE", "~/hf/hub")] {
        for name in ["owner/tiny@refs/pr/1", "owner/tiny@abc"] {
            assert_eq!(run(hub.shapes(&format!("{name} --list gemm")).env(variable, value)).exits(0).stdout, GEMMS);
        }
    }
    assert_eq!(hub.requests(), [""; 0]);
}

#[test]
fn nothing_is_fetched_while_a_variable_forbids_it() {
    let hub = Hub::start(only_config);
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        let ran = run(hub.shapes("owner/tiny").env(variable, "Yes")).exits(2);
        assert!(ran.stderr.contains(&format!("while {variable} is set")), "{}", ran.stderr);
    }
    assert_eq!(hub.requests(), [""; 0]);
}

#[test]
fn a_name_that_is_not_cached_is_fetched_with_the_users_token() {
    let hub = Hub::start(only_config);
    hub.write(".cache/huggingface/token", "from-home\n");
    hub.write("elsewhere", "from-path\r\n");
    for (variable, value, token) in [
        ("HF_HUB_OFFLINE", "0", Some("from-home")),
        ("HF_TOKEN_PATH", "~/elsewhere", Some("from-path")),
        ("HF_TOKEN", "from-variable", Some("from-variable")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
    ] {
        assert_eq!(run(hub.shapes("owner/tiny@refs/pr/1 --list gemm").env(variable, value)).exits(0).stdout, GEMMS);
        let request = hub.requests().remove(0);
        assert!(request.starts_with("GET /owner/tiny/resolve/refs%2Fpr%2F1/config.json HTTP/1.1"), "{request}");
        assert_eq!(request.lines().find_map(|line| line.strip_prefix("authorization: Bearer ")), token);
    }
}

#[test]
fn modelopts_file_is_fetched_too_through_a_redirect() {
    let hub = Hub::start(|request, stream| match request.split(' ').nth(1) {
        Some("/moved") => {
            reply(stream, "200 OK", r#"{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}"#)
        }
        Some(path) if path.ends_with("hf_quant_config.json") => reply(stream, "307 Moved\r\nLocation: /moved", ""),
        _ => only_config(request, stream),
    });
    assert!(run(&mut hub.shapes("owner/tiny --format csv")).exits(0).stdout.contains("not run,nvfp4,2"));
}

#[test]
fn a_reply_with_no_length_is_cut_off_at_the_limit() {
    let (sender, megabytes_sent) = mpsc::channel();
    let hub = Hub::start(move |_, mut stream| {
        let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
        let megabyte = vec![b' '; 1 << 20];
        sender.send((0..256).take_while(|_| stream.write_all(&megabyte).is_ok()).count()).unwrap();
    });
    assert!(run(&mut hub.shapes("owner/tiny")).exits(2).stderr.contains("over the limit of 16 MB"));
    assert!(megabytes_sent.recv().unwrap() < 128);
}

#[test]
fn a_refusal_is_explained() {
    for (status, wanted) in [("401 Unauthorized", "needs HF_TOKEN"), ("404 Not Found", "the Hub has no config.json")] {
        let hub = Hub::start(move |_, stream| reply(stream, status, ""));
        let ran = run(&mut hub.shapes("owner/tiny")).exits(2);
        assert!(ran.stderr.contains(wanted), "{}", ran.stderr);
    }
}
