//! The client against a mock of the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use tempfile::TempDir;

use super::*;

const FILE: &str = "200 OK\r\nx-repo-commit: abc123\r\ncontent-length: 2\r\n\r\n{}";
const CUT_SHORT: &str = "200 OK\r\nx-repo-commit: abc123\r\ncontent-length: 9\r\n\r\n{}";
const RENAMED: &str = "307 Moved\r\nlocation: /new/name\r\ncontent-length: 0\r\n\r\n";
const MISSING: &str = "404 Not Found\r\ncontent-length: 0\r\n\r\n";
const DOWN: &str = "503 Unavailable\r\ncontent-length: 0\r\n\r\n";

/// A client whose Hub gives these answers in turn.
fn hub(home: &TempDir, offline: &str, answers: &'static [&str]) -> Hub {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (answer, stream) in answers.iter().zip(listener.incoming()) {
            let mut stream = stream.unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            let answer = answer.replacen("\r\n", "\r\nconnection: close\r\n", 1);
            stream.write_all(format!("HTTP/1.1 {answer}").as_bytes()).unwrap();
        }
    });
    Hub::from_variables(|name| match name {
        "HF_HOME" => Some(home.path().display().to_string()),
        "HF_ENDPOINT" => Some(endpoint.clone()),
        "HF_HUB_OFFLINE" => Some(offline.to_owned()),
        _ => None,
    })
    .unwrap()
}

#[test]
fn a_cached_file_is_found_when_the_hub_is_down() {
    let home = TempDir::new().unwrap();
    let path = home.path().join("hub/models--a--b/snapshots/abc123/config.json");
    let hub = hub(&home, "0", &[RENAMED, FILE, FILE, MISSING, DOWN]);
    assert_eq!(hub.fetch("a/b", "config.json").unwrap(), Lookup::Found(path.clone()));
    assert_eq!(fs::read_to_string(&path).unwrap(), "{}");
    assert_eq!(hub.fetch("a/b", "other.json").unwrap(), Lookup::Absent);
    let lookup = hub.fetch("a/b", "other.json").unwrap();
    assert!(matches!(lookup, Lookup::Unknown(reason) if reason.contains("503")));
    assert_eq!(hub.fetch("a/b", "config.json").unwrap(), Lookup::Found(path));
}

#[test]
fn offline_the_hub_is_not_asked() {
    let home = TempDir::new().unwrap();
    let lookup = hub(&home, "TRUE", &[FILE, FILE]).fetch("a/b", "config.json").unwrap();
    assert_eq!(lookup, Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned()));
}

#[test]
fn a_download_that_is_cut_short_leaves_nothing_in_the_cache() {
    let home = TempDir::new().unwrap();
    let hub = hub(&home, "0", &[CUT_SHORT, CUT_SHORT, DOWN]);
    assert!(hub.fetch("a/b", "config.json").is_err());
    assert!(matches!(hub.fetch("a/b", "config.json").unwrap(), Lookup::Unknown(_)));
    assert!(hub.fetch("a/b", "../x").unwrap_err().to_string().contains("not a path inside"));
}
