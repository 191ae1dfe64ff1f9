//! The downloads, against a mock of the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};

use tempfile::TempDir;

use super::*;

const FILE: &str = "206 Partial\r\nx-repo-commit: abc123\r\netag: e1\r\ncontent-range: bytes 0-1/2\r\ncontent-length: 2\r\n\r\n{}";
const CUT_SHORT: &str = "206 Partial\r\ncontent-length: 2\r\n\r\n{";
const MISSING: &str = "404 Not Found\r\ncontent-length: 0\r\n\r\n";
const BUSY: &str = "429 Too Many Requests\r\ncontent-length: 0\r\n\r\n";

/// A model on a Hub that gives these answers in turn and then stops listening, with the first line of each request.
fn hub(home: &TempDir, offline: &str, answers: &'static [&str]) -> (Hub, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (answer, stream) in answers.iter().zip(listener.incoming()) {
            let mut stream = stream.unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let _ = sender
                .send(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().remove(0));
            let answer = answer.replacen("\r\n", "\r\nconnection: close\r\n", 1);
            stream.write_all(format!("HTTP/1.1 {answer}").as_bytes()).unwrap();
        }
        drop(listener);
    });
    let hub = Hub::from_variables("a/b", |name| match name {
        "HF_HOME" => Some(home.path().display().to_string()),
        "HF_ENDPOINT" => Some(endpoint.clone()),
        "HF_HUB_OFFLINE" => Some(offline.to_owned()),
        _ => None,
    });
    (hub.unwrap(), requests)
}

#[test]
fn all_files_are_of_one_commit_and_what_is_known_outlasts_the_hub() {
    let home = TempDir::new().unwrap();
    let path = home.path().join("hub/models--a--b/snapshots/abc123/config.json");
    let (hub, requests) = hub(&home, "0", &[FILE, FILE, MISSING]);
    for _ in 0..2 {
        assert_eq!(hub.fetch("config.json").unwrap(), Lookup::Found(path.clone()));
        assert_eq!(hub.fetch("other.json").unwrap(), Lookup::Absent);
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "{}");
    assert_eq!(requests.iter().last().unwrap(), "GET /a/b/resolve/abc123/other.json HTTP/1.1");
    assert!(matches!(hub.fetch("third.json").unwrap(), Lookup::Unknown(_)));
}

#[test]
fn a_busy_hub_and_a_broken_download_are_tried_again() {
    let home = TempDir::new().unwrap();
    let (hub, _) = hub(&home, "0", &[BUSY, FILE, CUT_SHORT, FILE, FILE]);
    let Lookup::Found(path) = hub.fetch("config.json").unwrap() else { panic!() };
    assert_eq!(fs::read_to_string(path).unwrap(), "{}");
}

#[test]
fn a_hub_that_stays_busy_is_not_taken_to_lack_the_file() {
    let home = TempDir::new().unwrap();
    let error = hub(&home, "0", &[BUSY; 4]).0.fetch("generation_config.json").unwrap_err();
    assert!(error.to_string().contains("429"), "{error}");
}

#[test]
fn offline_the_hub_is_not_asked_and_no_path_leaves_the_cache() {
    let home = TempDir::new().unwrap();
    let (hub, _) = hub(&home, "TRUE", &[FILE, FILE]);
    assert_eq!(
        hub.fetch("config.json").unwrap(),
        Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned())
    );
    assert!(hub.fetch("../x").unwrap_err().to_string().contains("not a path inside"));
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let (home, listener) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let hub = Hub::from_variables("a/b", |name| match name {
        "HF_HOME" => Some(home.path().display().to_string()),
        "HF_ENDPOINT" => Some(format!("http://{}", listener.local_addr().unwrap())),
        "HF_HUB_DOWNLOAD_TIMEOUT" => Some("1".to_owned()),
        _ => None,
    });
    let error = hub.unwrap().fetch("config.json").unwrap_err();
    assert_eq!(error.to_string(), "the Hub has sent nothing for 1s");
}
