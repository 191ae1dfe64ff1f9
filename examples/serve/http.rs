//! The HTTP side: reading a body within limits, handing its request to the scheduler, and sending the answer.
//!
//! When a client goes, axum drops its handler or its stream. That closes the request's outbox, which is how the scheduler
//! learns of it.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use futures_util::{StreamExt, stream};
use runner::job::Job;
use runner::model::Model;
use sampling_engine::openai::{self, Api, ApiError, Endpoint};
use tokio::sync::{Semaphore, mpsc};

use crate::scheduler::{Client, News};

/// How long a client can take to send its body. It holds a place in the queue meanwhile.
const BODY_TIME: Duration = Duration::from_secs(30);
/// How many steps' chunks a client can leave unread, beyond those that the socket holds, before it is dropped.
const MOST_UNREAD_STEPS: usize = 256;
/// How many requests are tokenised and compiled at once. Each can take a core, and much memory for a long prompt.
const ADMITTING_THREADS: usize = 2;

/// What the handlers share.
pub struct Server {
    api: Api,
    model: Arc<Model>,
    to_scheduler: std::sync::mpsc::Sender<Client>,
    /// A permit for each request that can run or wait.
    places: Arc<Semaphore>,
    max_body_bytes: usize,
}

impl Server {
    pub fn new(
        api: Api,
        model: Arc<Model>,
        to_scheduler: std::sync::mpsc::Sender<Client>,
        places: usize,
        max_body_bytes: usize,
    ) -> Self {
        let places = Arc::new(Semaphore::new(places.min(Semaphore::MAX_PERMITS)));
        Self { api, model, to_scheduler, places, max_body_bytes }
    }

    /// Answers the requests that come to `listener`. It returns only if it cannot start.
    pub fn run(self, listener: TcpListener) -> Result<()> {
        let routes = Router::new()
            .route("/v1/models", get(models))
            .route(
                "/v1/chat/completions",
                post(|server, body| complete(server, Endpoint::Chat, body)),
            )
            .route(
                "/v1/completions",
                post(|server, body| complete(server, Endpoint::Completions, body)),
            )
            .fallback(|method, uri, body| no_route(StatusCode::NOT_FOUND, method, uri, body))
            .method_not_allowed_fallback(|method, uri, body| {
                no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri, body)
            })
            .with_state(Arc::new(self));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(ADMITTING_THREADS)
            .build()?;
        listener.set_nonblocking(true)?;
        runtime.block_on(async {
            // Without TCP_NODELAY, a chunk would wait until the client has acknowledged the one before it.
            let listener = tokio::net::TcpListener::from_std(listener)?
                .tap_io(|socket| _ = socket.set_nodelay(true));
            Ok(axum::serve(listener, routes).await?)
        })
    }

    /// Reads a request and gives it to the scheduler. It returns whether the answer is a stream, and where that arrives.
    async fn admit(
        self: Arc<Self>,
        endpoint: Endpoint,
        body: Body,
    ) -> Result<(bool, mpsc::Receiver<News>), ApiError> {
        let Ok(place) = self.places.clone().try_acquire_owned() else {
            _ = read_body(body, 0).await;
            return Err(ApiError::new(503, "the server's queue is full; try again later"));
        };
        let body = read_body(body, self.max_body_bytes).await?;
        let (outbox, inbox) = mpsc::channel(MOST_UNREAD_STEPS);
        let start = move || {
            let request = openai::Request::parse(&body, endpoint)?;
            let is_stream = request.stream;
            let job = Job::start(&self.api, &self.model, request)?;
            self.to_scheduler.send(Client { job, outbox, _place: place }).map_err(|_| lost())?;
            Ok((is_stream, inbox))
        };
        tokio::task::spawn_blocking(start).await.map_err(|error| ApiError::new(500, error))?
    }
}

async fn models(State(server): State<Arc<Server>>) -> Response {
    json(StatusCode::OK, server.api.models())
}

async fn complete(State(server): State<Arc<Server>>, endpoint: Endpoint, body: Body) -> Response {
    let (is_stream, mut inbox) = match server.admit(endpoint, body).await {
        Ok(admitted) => admitted,
        Err(error) => return failure(&error),
    };
    // Even a stream waits for its first news, so that a request that fails at once has the status of its error.
    match next_news(&mut inbox).await {
        News::Failure(error) => failure(&error),
        News::End(whole) if !is_stream => json(StatusCode::OK, &whole[0]),
        first => events(first, inbox),
    }
}

/// Makes the response that streams the `first` news, and then the rest from `inbox`, as server-sent events.
fn events(first: News, inbox: mpsc::Receiver<News>) -> Response {
    let has_more = |news: &News| matches!(news, News::Chunks(_));
    let rest = stream::unfold((has_more(&first), inbox), move |(goes_on, mut inbox)| async move {
        if !goes_on {
            return None;
        }
        let news = next_news(&mut inbox).await;
        let goes_on = has_more(&news);
        Some((news, (goes_on, inbox)))
    });
    let texts = stream::iter([first]).chain(rest).flat_map(|news| stream::iter(texts_of(news)));
    Sse::new(texts.map(|text| Ok::<_, Infallible>(Event::default().data(text)))).into_response()
}

/// The data of each event that carries `news`.
fn texts_of(news: News) -> Vec<String> {
    match news {
        News::Chunks(chunks) => chunks.iter().map(ToString::to_string).collect(),
        News::End(chunks) => {
            chunks.iter().map(ToString::to_string).chain(["[DONE]".into()]).collect()
        }
        News::Failure(error) => vec![error.to_json().to_string()],
    }
}

async fn next_news(inbox: &mut mpsc::Receiver<News>) -> News {
    inbox.recv().await.unwrap_or_else(|| News::Failure(lost()))
}

/// The error of a request that the scheduler has dropped without a word.
fn lost() -> ApiError {
    ApiError::new(
        500,
        "the request was dropped, as its client read too slowly or the server is stopping",
    )
}

/// Reads a body of at most `limit` bytes. A larger one is still read to its end, and is thrown away, because a client
/// that is cut off while it writes would never see the error.
async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, ApiError> {
    let read = async {
        let mut pieces = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut length = 0;
        while let Some(piece) = pieces.next().await {
            let piece = piece
                .map_err(|error| ApiError::new(400, format!("cannot read the body: {error}")))?;
            length += piece.len();
            if length <= limit {
                bytes.extend_from_slice(&piece);
            }
        }
        if length > limit {
            return Err(ApiError::new(
                413,
                format!("the body has {length} bytes, but must have at most {limit}"),
            ));
        }
        Ok(bytes)
    };
    let too_slow = |_| ApiError::new(408, format!("the body did not arrive within {BODY_TIME:?}"));
    tokio::time::timeout(BODY_TIME, read).await.map_err(too_slow)?
}

async fn no_route(status: StatusCode, method: Method, uri: Uri, body: Body) -> Response {
    _ = read_body(body, 0).await;
    let routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions";
    failure(&ApiError::new(
        status.as_u16(),
        format!("there is no {method} {}; this server has {routes}", uri.path()),
    ))
}

fn failure(error: &ApiError) -> Response {
    json(
        StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        error.to_json(),
    )
}

fn json(status: StatusCode, body: impl ToString) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
