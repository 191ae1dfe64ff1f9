//! The whole server, over loopback, on a tiny model with random weights and one letter for each token.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::*;

/// Starts a server that runs until the tests end.
fn serve(arguments: &[&str]) -> SocketAddr {
    let start = ["serve", "--model", "tests/data/tiny-llama", "--port", "0"];
    let flags = Flags::parse_from([&start, arguments].concat());
    let (announce, announced) = mpsc::channel();
    std::thread::spawn(move || run(&flags, |address| announce.send(address).unwrap()).unwrap());
    announced.recv().unwrap()
}

/// Sends a request that says its body has `length` bytes. With HTTP/1.0, the response ends when the connection does.
fn open(address: SocketAddr, line: &str, length: usize, body: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "{line} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n").unwrap();
    socket.write_all(body).unwrap();
    socket
}

/// The status and the body of the response.
fn send(address: SocketAddr, line: &str, body: &[u8]) -> (u16, String) {
    let mut response = String::new();
    open(address, line, body.len(), body).read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

fn complete(address: SocketAddr, body: &Value) -> (u16, Value) {
    let (status, body) = send(address, "POST /v1/completions", body.to_string().as_bytes());
    (status, serde_json::from_str(&body).unwrap())
}

#[test]
fn it_listens_on_loopback_and_lists_its_model() {
    let address = serve(&[]);
    assert!(address.ip().is_loopback());
    let models: Value = serde_json::from_str(&send(address, "GET /v1/models", b"").1).unwrap();
    assert_eq!(models["data"][0]["id"], "tests/data/tiny-llama");
}

#[test]
fn a_stream_has_the_whole_answer_as_events() {
    let address = serve(&[]);
    let mut body = json!({"messages": [{"role": "user", "content": "b c"}], "seed": 1, "max_tokens": 9, "ignore_eos": true});
    let chat =
        |body: &Value| send(address, "POST /v1/chat/completions", body.to_string().as_bytes()).1;
    let whole: Value = serde_json::from_str(&chat(&body)).unwrap();
    body["stream"] = true.into();
    let stream = chat(&body);

    let events: Vec<&str> = stream
        .split_terminator("\n\n")
        .map(|event| event.strip_prefix("data: ").unwrap())
        .collect();
    let [chunks @ .., "[DONE]"] = &events[..] else { panic!("{stream}") };
    let chunks: Vec<Value> =
        chunks.iter().map(|chunk| serde_json::from_str(chunk).unwrap()).collect();
    let text: String = chunks
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
        .collect();
    assert!(chunks.len() > 5);
    assert_eq!(whole["choices"][0]["message"]["content"], text);
}

#[test]
fn answers_do_not_depend_on_what_else_runs() {
    let address = serve(&["--max-running", "3", "--chunk", "2"]);
    let choices = |seed: usize| {
        let body = json!({"prompt": ["b c d e f", "z"], "n": 1 + seed % 3, "seed": seed, "max_tokens": 20});
        let (status, mut response) = complete(address, &body);
        assert_eq!(status, 200);
        response["choices"].take()
    };
    let alone: Vec<Value> = (0..8).map(choices).collect();
    let together: Vec<Value> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..8).map(|seed| scope.spawn(move || choices(seed))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(together, alone);
    assert_ne!(alone[0], alone[3]);
}

#[test]
fn every_refusal_has_its_status_and_openais_shape() {
    let address = serve(&["--max-body-bytes", "1000"]);
    let no_token =
        br#"{"prompt": "b", "stream": true, "allowed_token_ids": [4], "banned_token_ids": [4]}"#;
    for (line, body, status) in [
        ("POST /v1/completions", &b"{"[..], 400),
        ("POST /v1/completions", br#"{"prompt": "b", "stream": true, "guided_regex": "("}"#, 400),
        ("POST /v1/completions", no_token, 400),
        ("POST /v1/chat/completions", br#"{"prompt": "b"}"#, 400),
        ("POST /v1/completions", &vec![b' '; 8 << 20], 413),
        ("POST /v1/embeddings", b"{}", 404),
        ("GET /v1/completions", b"", 405),
    ] {
        let response = send(address, line, body);
        let error = serde_json::from_str::<Value>(&response.1).unwrap()["error"].take();
        assert_eq!(
            (response.0, &error["type"]),
            (status, &json!("invalid_request_error")),
            "{error}"
        );
    }
    assert_eq!(complete(address, &json!({"prompt": "b"})).0, 200);
}

#[test]
fn a_full_queue_refuses_until_a_client_goes() {
    let address = serve(&["--max-running", "1", "--max-waiting", "0"]);
    let status = || complete(address, &json!({"prompt": "b", "max_tokens": 1})).0;
    // A client that has not sent all of its body keeps its place for as long as the test likes. The other request can
    // get there first, and then both try again.
    let mut attempts = (0..1000).map(|_| open(address, "POST /v1/completions", 100, b"{"));
    let stalled = attempts.find(|_| status() == 503).unwrap();
    drop(stalled);
    assert!((0..10_000).any(|_| status() == 200));
}

#[test]
fn a_request_whose_client_has_gone_or_stopped_reading_is_dropped() {
    let flags = Flags::parse_from(["serve", "--model", "tests/data/tiny-llama"]);
    let model = Model::load(&flags.model).unwrap();
    let api = runner::job::api_of(&model, 50).unwrap();
    let places = Arc::new(tokio::sync::Semaphore::new(3));
    let (to_scheduler, arrivals) = mpsc::channel();
    let [gone, mut stalled, mut reading] = [50, 2, 50].map(|room| {
        let body = br#"{"prompt": "b", "stream": true, "allowed_token_ids": [7]}"#;
        let request = sampling_engine::openai::Request::parse(body, None).unwrap();
        let (outbox, inbox) = tokio::sync::mpsc::channel(room);
        let job = runner::job::Job::start(&api, &model, request).unwrap();
        let _place = places.clone().try_acquire_owned().unwrap();
        to_scheduler.send(scheduler::Client { job, outbox, _place }).unwrap();
        inbox
    });
    drop((gone, to_scheduler));

    let mut engine = Engine::new(&model, api.sampler(), 64);
    scheduler::run(&mut engine, &arrivals, 8);
    let count = |inbox: &mut tokio::sync::mpsc::Receiver<_>| {
        std::iter::from_fn(|| inbox.try_recv().ok()).count()
    };
    assert_eq!((count(&mut stalled), count(&mut reading)), (2, 50));
    assert_eq!((engine.timing.tokens, places.available_permits()), (3 + 50, 3));
}
