//! The downloads, against a mock of the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};

use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

const FILE: &str = "200 OK\r\nx-repo-commit: COMMIT\r\netag: e1\r\ncontent-length: 2\r\n\r\n{}";
const CUT_SHORT: &str = "200 OK\r\ncontent-length: 2\r\n\r\n{";
const RENAMED: &str = "307 Moved\r\nlocation: /new/name\r\ncontent-length: 0\r\n\r\n";
const MISSING: &str = "404 Not Found\r\ncontent-length: 0\r\n\r\n";
const GATED: &str = "403 Forbidden\r\ncontent-length: 7\r\n\r\nRefused";
const BUSY: &str = "429 Too Many Requests\r\ncontent-length: 0\r\n\r\n";

fn client_of(listener: &TcpListener, cache: &TempDir) -> Hub {
    let client = HFClientBuilder::new()
        .endpoint(format!("http://{}", listener.local_addr().unwrap()))
        .cache_dir(cache.path())
        .retry_base_delay(Duration::from_millis(1));
    Hub::new(client, "a", "b", |_| None).unwrap()
}

/// A model on a Hub that gives these answers in turn and then stops listening, with the first line of each request.
/// A download takes two answers, as it asks for the headers first.
fn hub(cache: &TempDir, answers: &'static [&str]) -> (Hub, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let hub = client_of(&listener, cache);
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (answer, stream) in answers.iter().zip(listener.incoming()) {
            let mut stream = stream.unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let mut request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(request.remove(0));
            let answer = answer.replacen("\r\n", "\r\nconnection: close\r\n", 1);
            write!(stream, "HTTP/1.1 {}", answer.replace("COMMIT", COMMIT)).unwrap();
        }
        // The channel closes after the socket, so a test can wait until the Hub is down.
        drop(listener);
    });
    (hub, requests)
}

fn text_of(lookup: Result<Lookup>) -> String {
    let Lookup::Found(path) = lookup.unwrap() else { panic!("the file was not found") };
    fs::read_to_string(path).unwrap()
}

#[test]
fn all_files_are_of_one_commit_and_what_is_known_outlasts_the_hub() {
    let cache = TempDir::new().unwrap();
    let path = cache.path().join(format!("models--a--b/snapshots/{COMMIT}/config.json"));
    let (hub, requests) = hub(&cache, &[RENAMED, FILE, FILE, MISSING]);
    for _ in 0..2 {
        assert_eq!(hub.fetch("config.json").unwrap(), Lookup::Found(path.clone()));
        assert_eq!(hub.fetch("other.json").unwrap(), Lookup::Absent);
    }
    let last = requests.iter().last().unwrap();
    assert_eq!(last, format!("HEAD /a/b/resolve/{COMMIT}/other.json HTTP/1.1"));
    assert_eq!(text_of(hub.fetch("config.json")), "{}");
    assert!(matches!(hub.fetch("third.json").unwrap(), Lookup::Unknown(_)));
}

#[test]
fn a_busy_hub_is_asked_again() {
    let cache = TempDir::new().unwrap();
    let (hub, _) = hub(&cache, &[BUSY, FILE, BUSY, FILE]);
    assert_eq!(text_of(hub.fetch("config.json")), "{}");
}

#[test]
fn a_hub_that_stays_busy_or_refuses_is_not_taken_to_lack_the_file() {
    let cache = TempDir::new().unwrap();
    let error = |answers| hub(&cache, answers).0.fetch("generation_config.json").unwrap_err();
    assert!(error(&[BUSY; 20]).to_string().contains("429"));
    assert!(error(&[GATED]).to_string().contains("set HF_TOKEN"));
}

#[test]
fn neither_part_of_a_file_nor_an_error_page_stays_in_the_cache() {
    let cache = TempDir::new().unwrap();
    let (hub, _) = hub(&cache, &[FILE, CUT_SHORT, FILE, GATED, FILE, FILE]);
    assert!(hub.fetch("config.json").is_err());
    let error = hub.fetch("config.json").unwrap_err();
    assert!(error.to_string().contains("7 bytes in place of the file's 2"), "{error}");
    assert_eq!(text_of(hub.fetch("config.json")), "{}");
}

#[test]
fn offline_only_the_cache_is_asked() {
    let cache = TempDir::new().unwrap();
    let (mut hub, _) = hub(&cache, &[FILE; 4]);
    hub.fetch("config.json").unwrap();
    hub.is_offline = true;
    assert_eq!(text_of(hub.fetch("config.json")), "{}");
    let unknown = Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned());
    assert_eq!(hub.fetch("other.json").unwrap(), unknown);
}

#[test]
fn a_second_program_waits_for_the_first_and_takes_its_file() {
    let cache = TempDir::new().unwrap();
    let (first, _) = hub(&cache, &[FILE, FILE]);
    let (second, requests_of_second) = hub(&cache, &[GATED]);
    let lock = first.wait_for_other_downloads().unwrap();
    let waiting = std::thread::spawn(move || second.fetch("config.json"));
    assert!(requests_of_second.recv_timeout(Duration::from_millis(200)).is_err());
    first.on_hub("config.json").unwrap();
    drop(lock);
    assert_eq!(text_of(waiting.join().unwrap()), "{}");
}

#[test]
fn the_variables_are_read_or_refused_by_name() {
    let with = |name: &str, value: &str| {
        Hub::new(HFClientBuilder::new(), "a", "b", |asked| (asked == name).then(|| value.into()))
    };
    assert!(with("HF_HUB_OFFLINE", "TRUE").unwrap().is_offline);
    assert!(!with("HF_HUB_OFFLINE", "0").unwrap().is_offline);
    assert_eq!(with("HF_HUB_DOWNLOAD_TIMEOUT", "7").unwrap().patience.as_secs(), 7);
    for (name, value) in [("HF_HOME", ""), ("HF_HUB_CACHE", ""), ("HF_HUB_DOWNLOAD_TIMEOUT", "0")] {
        assert!(with(name, value).err().unwrap().to_string().starts_with(name));
    }
}

#[test]
fn no_path_leaves_the_cache() {
    let cache = TempDir::new().unwrap();
    let (hub, _) = hub(&cache, &[FILE; 4]);
    for path in ["../x", "/x"] {
        assert!(hub.fetch(path).unwrap_err().to_string().contains("not a path inside"));
    }
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let (cache, listener) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let hub = Hub { patience: Duration::from_millis(50), ..client_of(&listener, &cache) };
    let error = hub.fetch("config.json").unwrap_err();
    assert_eq!(error.to_string(), "the Hub has sent nothing for 50ms");
}
