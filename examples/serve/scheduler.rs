//! Continuous batching: every step of the model serves the oldest requests, which join and leave between steps.

use std::sync::mpsc::Receiver;

use runner::job::Job;
use runner::serving::Engine;
use sampling_engine::openai::{ApiError, Response};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

/// What a client is sent after a step.
pub enum News {
    /// These chunks of a stream, with more to come.
    Chunks(Vec<Response>),
    /// The last chunks of a stream, or the whole response.
    End(Vec<Response>),
    Failure(ApiError),
}

/// An admitted request, with the way back to whoever sent it. Dropping it cancels the request and frees its caches.
pub struct Client {
    pub job: Job,
    pub outbox: mpsc::Sender<News>,
    /// The request's place in the queue, which is free again once this is dropped.
    pub _place: OwnedSemaphorePermit,
}

/// Runs the requests from `arrivals`, at most `max_running` prompts at a time, until no more can arrive.
pub fn run(engine: &mut Engine<'_>, arrivals: &Receiver<Client>, max_running: usize) {
    let mut clients: Vec<Client> = Vec::new();
    while let Ok(first) = arrivals.recv() {
        clients.push(first);
        while !clients.is_empty() {
            clients.extend(arrivals.try_iter());
            clients.retain(|client| !client.outbox.is_closed());

            let prompts = clients.iter_mut().flat_map(|client| &mut client.job.prompts);
            let running = prompts.filter(|prompt| prompt.is_running()).take(max_running);
            match engine.step(running) {
                Ok(()) => clients.retain_mut(Client::send_news),
                // A request's own fault is in its news. This one is the model's or the device's.
                Err(error) => {
                    eprintln!("error: {error:#}");
                    for client in clients.drain(..) {
                        _ = client.outbox.try_send(News::Failure(ApiError::new(500, &error)));
                    }
                }
            }
        }
    }
}

impl Client {
    /// Sends what the last step has brought, and returns whether the request goes on.
    fn send_news(&mut self) -> bool {
        let news = match self.job.news() {
            Ok(last) if self.job.responder.is_finished() => News::End(last),
            Ok(chunks) if chunks.is_empty() => return true,
            Ok(chunks) => News::Chunks(chunks),
            Err(error) => News::Failure(error),
        };
        let has_more = matches!(news, News::Chunks(_));
        // A full outbox means that the client has stopped reading. Waiting for it would hold up all the others.
        self.outbox.try_send(news).is_ok() && has_more
    }
}
