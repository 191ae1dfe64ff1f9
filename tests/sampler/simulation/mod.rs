//! A busy server: each healthy request must get exactly what it gets alone.

mod requests;

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::speculation::Drafter;
use sampling_engine::{
    Batch, Group, Logprobs, RowError, Sample, Sampler, SamplingParams, Sequence, Snapshot,
};

use crate::{has_gpu_kernel, tensor, toy};
use requests::{Submission, WIDTH, random_submissions};

const REQUESTS: usize = 1000;

#[derive(Debug, Default, PartialEq)]
struct Transcript {
    prompt_logprobs: BTreeMap<usize, Logprobs>,
    samples: Vec<(usize, Sample)>,
    /// The tokens, text, message, reason, score and cumulative logprob of each.
    completions: Vec<String>,
    has_tool_call: bool,
    error: Option<RowError>,
}

/// The tokens that the model has read for one sequence.
#[derive(Clone, Default)]
struct Caches {
    own: Vec<u32>,
    /// With guidance, those of the negative prompt and the output.
    unconditional: Vec<u32>,
}

impl Caches {
    /// Pushes up to `chunk` unread tokens of `sequence` to the batch, and their logits to `rows`.
    fn read(
        &mut self,
        sequence: &Sequence,
        chunk: usize,
        batch: &mut Batch,
        rows: &mut Vec<Vec<f32>>,
    ) {
        let mut forward = |cache: &mut Vec<u32>, tokens: &[u32]| {
            for &token in tokens {
                cache.push(token);
                rows.push(toy::logits(cache, WIDTH));
            }
        };
        // A banned string takes tokens back.
        self.own.truncate(sequence.position() - 1);
        let start = self.own.len();
        let end = sequence.position().min(start + chunk);
        batch.push(sequence, start..end).unwrap();
        forward(&mut self.own, &sequence.tokens_from(start)[..end - start]);

        let Some(length) = sequence.unconditional_position() else { return };
        self.unconditional.truncate(length - 1);
        let start = self.unconditional.len();
        // Both caches must reach their ends in the same batch.
        let draws = end == sequence.position();
        let end = if draws { length } else { (length - 1).min(start + chunk) };
        if start < end {
            batch.push_unconditional(sequence, start..end).unwrap();
            let unread = sequence.unconditional_tokens_from(start);
            forward(&mut self.unconditional, &unread[..end - start]);
        }
    }
}

struct Running {
    id: usize,
    group: Group,
    is_single: bool,
    /// Each running sequence's caches.
    caches: Vec<Caches>,
    /// Whether the request would draw from a row with a NaN, and not fail.
    repairs_rows: bool,
    is_poisoned: bool,
    transcript: Transcript,
}

impl Running {
    fn new(sampler: &Sampler, id: usize, Submission { params, prompt }: &Submission) -> Self {
        let mut group = sampler.group(params, prompt).unwrap();
        let mut is_single = params.n.or(params.beam_width).is_none();
        if is_single && id.is_multiple_of(50) {
            let mut sequence = sampler.sequence(params, prompt).unwrap();
            sequence.add_processor(|_, _, _| panic!("a fault in a processor"));
            group = sequence.into();
            is_single = false;
        }
        Self {
            id,
            group,
            is_single,
            caches: vec![Caches::default()],
            repairs_rows: params.remove_invalid_values == Some(true),
            is_poisoned: false,
            transcript: Transcript::default(),
        }
    }

    /// Loses the caches, and sends a single sequence through bytes.
    fn preempt(&mut self, sampler: &Sampler, as_json: bool) {
        self.caches.fill(Caches::default());
        if self.is_single {
            let snapshot = self.group.running().next().unwrap().snapshot().unwrap();
            let snapshot: Snapshot = match as_json {
                true => serde_json::from_str(&serde_json::to_string(&snapshot).unwrap()).unwrap(),
                false => postcard::from_bytes(&postcard::to_allocvec(&snapshot).unwrap()).unwrap(),
            };
            self.group = sampler.restore(&snapshot).unwrap().into();
        }
    }

    /// Forks, drafts, runs ahead and comes back, or takes a speculative step. None of it may show.
    fn wander(&mut self, sampler: &Sampler, rng: &mut StdRng) -> bool {
        let Some(mut sequence) = self.group.running().next().cloned() else { return false };
        if !self.is_single || sequence.output().is_empty() {
            return false;
        }
        let run = |sequence: &mut Sequence| {
            for _ in 0..3 {
                // A step that fails leaves the sequence as it was.
                let _ = toy::try_step(sampler, sequence);
            }
        };
        // Steps that meet a banned string can take back tokens that a truncation cannot restore.
        let can_come_back = sequence.params().banned_strings.is_none();
        match rng.random_range(0..4) {
            0 => run(&mut sequence.fork(9)),
            1 if can_come_back => {
                let length = sequence.output().len();
                run(&mut sequence);
                sequence.truncate(length);
            }
            2 => sequence.set_params(&sequence.params().clone()).unwrap(),
            _ => self.speculate(sampler, &mut sequence, rng),
        }
        self.group = sequence.into();
        self.caches = vec![Caches::default()];
        true
    }

    fn speculate(&mut self, sampler: &Sampler, sequence: &mut Sequence, rng: &mut StdRng) {
        let mut drafter = Drafter::new(sequence);
        for _ in 0..3 {
            let tokens = drafter.sequence().tokens();
            let seen = if rng.random_bool(0.7) { &tokens[..] } else { &[] };
            sampler.draft(&tensor(toy::logits(seen, WIDTH)), [&mut drafter]).unwrap();
        }
        let model = |history: &[u32]| toy::logits(history, WIDTH);
        // After an error the sequence is unchanged, and its next step fails as it would have.
        if let Ok(verdict) =
            crate::speculation::verify(sampler, sequence, drafter.into_draft(), model)
        {
            self.transcript.samples.extend(verdict.samples.into_iter().map(|sample| (0, sample)));
        }
    }

    fn is_over(&self) -> bool {
        self.group.is_finished() || self.transcript.error.is_some()
    }

    fn into_transcript(mut self) -> Transcript {
        for completion in self.group.completions() {
            let s = completion.sequence();
            let fields = (
                s.output(),
                s.text(),
                s.message(),
                s.finish_reason(),
                completion.score(),
                s.cumulative_logprob(),
            );
            self.transcript.has_tool_call |= !s.message().tool_calls.is_empty();
            self.transcript.completions.push(format!("{fields:?}"));
        }
        self.transcript
    }
}

/// With `chaos`, chunks are short, idle rows are NaN, and now and then so is a request's row.
fn step(
    sampler: &Sampler,
    batch: &mut Batch,
    running: &mut [Running],
    mut chaos: Option<&mut StdRng>,
) {
    batch.clear();
    let mut rows: Vec<Vec<f32>> = Vec::new();
    for request in running.iter_mut() {
        // Rewinds give a group's samples different lengths. Short chunks would then let some draw
        // before the others, which changes the order of the transcript.
        let lengths: BTreeSet<usize> = request.group.running().map(Sequence::position).collect();
        let chunk = match chaos.as_mut() {
            Some(rng) if lengths.len() <= 1 => rng.random_range(1..12),
            _ => 1000,
        };
        for (sequence, caches) in request.group.running().zip(&mut request.caches) {
            caches.read(sequence, chunk, batch, &mut rows);
        }
        let Some(rng) = chaos.as_mut().filter(|_| !request.is_over()) else { continue };
        let is_last_row_needed = batch.rows().last() == Some(&(rows.len() as u32 - 1));
        if is_last_row_needed && !request.repairs_rows && rng.random_bool(0.01) {
            rows.last_mut().unwrap()[rng.random_range(0..WIDTH)] = f32::NAN;
            request.is_poisoned = true;
        }
        if rng.random_bool(0.2) {
            batch.skip(1).unwrap();
            rows.push(vec![f32::NAN; WIDTH]);
        }
    }
    if rows.is_empty() {
        return;
    }
    let mut logits = crate::tensor(rows);
    if chaos.is_some_and(|rng| rng.random()) {
        logits = batch.select(&logits).unwrap();
    }

    let groups = running.iter_mut().map(|request| &mut request.group);
    for (step, request) in
        sampler.step_groups(&logits, batch, groups, &[]).unwrap().into_iter().zip(running)
    {
        match step {
            Ok(step) => {
                request.caches =
                    step.parents.iter().map(|&parent| request.caches[parent].clone()).collect();
                request.transcript.prompt_logprobs.extend(step.prompt_logprobs);
                request.transcript.samples.extend(step.samples);
            }
            Err(error) => request.transcript.error = Some(error),
        }
    }
}

/// The name of every parameter that the library declares.
fn declared_parameters() -> BTreeSet<String> {
    let listing = format!("{:#?}", SamplingParams::default());
    let names = listing.lines().filter_map(|line| line.trim().strip_suffix(": None,"));
    let names: BTreeSet<String> = names.map(String::from).collect();
    // Only the first and last lines are not fields.
    assert_eq!(names.len(), listing.lines().count() - 2, "{listing}");
    names
}

/// How often the things happened that the simulation is there to try.
#[derive(Debug, Default)]
struct Tally {
    healthy: usize,
    poisoned: usize,
    snapshots: usize,
    detours: usize,
    /// The requests that failed by their own grammar or processor.
    hostile: usize,
    /// The rewinds of the healthy requests.
    rewinds: usize,
    /// The healthy requests that made a tool call.
    calls: usize,
    /// For each parameter, the healthy requests that set it.
    parameters: BTreeMap<String, usize>,
}

impl Tally {
    fn add(&mut self, params: &SamplingParams, transcript: &Transcript) {
        match transcript.error {
            None => self.healthy += 1,
            Some(RowError::Constraint { .. } | RowError::Processor { .. }) => {
                self.hostile += 1;
                return;
            }
            Some(_) => return,
        }
        self.rewinds += transcript.samples.iter().filter(|it| it.1.rewind.is_some()).count();
        self.calls += usize::from(transcript.has_tool_call);
        for name in serde_json::json!(params).as_object().unwrap().keys() {
            *self.parameters.entry(name.clone()).or_default() += 1;
        }
    }

    fn assert_is_enough(&self) {
        println!("{self:?}");
        let mut untested = declared_parameters();
        untested.retain(|name| !self.parameters.contains_key(name));
        assert!(untested.is_empty(), "no healthy request set {untested:?}: add to requests.rs");
        assert!(self.healthy > 700 && self.poisoned > 40 && self.snapshots > 250);
        assert!(self.parameters["regex"] > 100 && self.parameters["guidance_scale"] > 40);
        assert!(self.hostile > 15 && self.detours > 300 && self.rewinds > 50 && self.calls > 2);
    }
}

#[test]
fn a_thousand_requests_each_get_what_they_get_alone() {
    let sampler = requests::sampler();
    let mut rng = StdRng::seed_from_u64(1);
    let requests = random_submissions(REQUESTS, &mut rng);
    let mut waiting: Vec<usize> = (0..REQUESTS).collect();
    waiting.shuffle(&mut rng);

    let mut batch = Batch::new();
    let mut running = Vec::new();
    let mut tally = Tally::default();
    while !(waiting.is_empty() && running.is_empty()) {
        let arrivals = waiting.split_off(waiting.len().saturating_sub(rng.random_range(1..5)));
        running.extend(arrivals.into_iter().map(|id| Running::new(&sampler, id, &requests[id])));
        running.shuffle(&mut rng);
        for request in &mut running {
            if rng.random_bool(0.05) {
                request.preempt(&sampler, rng.random());
                tally.snapshots += usize::from(request.is_single);
            } else if rng.random_bool(0.1) {
                tally.detours += usize::from(request.wander(&sampler, &mut rng));
            }
        }
        let scheduled = rng.random_range(running.len().div_ceil(2)..=running.len());
        step(&sampler, &mut batch, &mut running[..scheduled], Some(&mut rng));

        for request in running.extract_if(.., |request| request.is_over()).collect::<Vec<_>>() {
            if request.is_poisoned {
                // A row whose mask could not be made is never looked at, so its NaN is not found.
                let error = &request.transcript.error;
                let is_found = matches!(error, Some(RowError::NaN { .. }));
                assert!(is_found || is_past_budget(&request.transcript), "{error:?}");
                tally.poisoned += 1;
                continue;
            }
            let mut alone = [Running::new(&sampler, request.id, &requests[request.id])];
            while !alone[0].is_over() {
                step(&sampler, &mut Batch::new(), &mut alone, None);
            }
            let id = request.id;
            let [alone] = alone.map(Running::into_transcript);
            let mut busy = request.into_transcript();
            // A first draw that fails takes the scores of its own chunk with it.
            if alone.error.is_some() && alone.prompt_logprobs.is_empty() {
                busy.prompt_logprobs.clear();
            }
            // Threads decide whether one mask or the masks of all the samples go past their budget first.
            if is_past_budget(&busy) && is_past_budget(&alone) {
                busy.error.clone_from(&alone.error);
            }
            assert_eq!(busy, alone, "request {id}: {}", serde_json::json!(requests[id].params));
            tally.add(&requests[id].params, &alone);
        }
    }
    tally.assert_is_enough();
    // Every parameter has now been set by a healthy request, and the sampler is strict. So with a GPU kernel, every
    // parameter has stayed on it.
    assert_eq!(sampler.row_counts().cpu == 0, has_gpu_kernel());
}

fn is_past_budget(transcript: &Transcript) -> bool {
    transcript.error.as_ref().is_some_and(|error| error.to_string().contains("units of work"))
}
