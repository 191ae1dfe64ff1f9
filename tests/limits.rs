//! What one request can cost under the untrusted limits, with all its settings together. The allocator counts for the
//! whole process, so these tests are a program of their own, and take turns.

#[path = "../benches/limits/grammars.rs"]
mod grammars;
#[path = "../benches/limits/search.rs"]
mod search;
#[path = "../benches/limits/workload.rs"]
mod workload;

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use peak_alloc::PeakAlloc;
use sampling_engine::{
    BoxError, Dialect, ParamsError, Sampler, SamplingParams, ToolFormat, Vocabulary,
};
use search::{MOST_BYTES, MOST_WORK};
use serde_json::{Map, Value, json};
use workload::{WIDTH, admit, prompt, row, step, word};

#[global_allocator]
static MEMORY: PeakAlloc = PeakAlloc;

/// Returns the shared sampler, once no other test is running.
fn sampler() -> MutexGuard<'static, Sampler> {
    static SAMPLER: LazyLock<Mutex<Sampler>> = LazyLock::new(|| {
        // Each thread keeps scratch memory, so their number is part of what the tests measure.
        rayon::ThreadPoolBuilder::new().num_threads(2).build_global().unwrap();
        Mutex::new(workload::sampler().unwrap())
    });
    SAMPLER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn params(settings: &Value) -> SamplingParams {
    SamplingParams::from_body(settings, Dialect::Native).unwrap().params
}

/// The most bytes that `work` holds at once.
fn peak_of(work: impl FnOnce()) -> u64 {
    let before = MEMORY.current_usage();
    MEMORY.reset_peak_usage();
    work();
    MEMORY.peak_usage().saturating_sub(before) as u64
}

/// Takes up to `count` steps of a request, and returns the error that stops it, if one does.
fn run(sampler: &Sampler, settings: &Value, count: usize) -> anyhow::Result<()> {
    let row = row()?;
    let mut group = admit(sampler, &settings.to_string(), &prompt())?;
    for _ in 0..count {
        if !group.is_finished() {
            step(sampler, &mut group, &row)?;
        }
    }
    Ok(())
}

#[test]
fn the_costliest_combinations_keep_to_their_estimates_and_one_more_sample_is_refused() {
    let sampler = sampler();
    let (prompt, row) = (prompt(), row().unwrap());
    let found = search::costliest(&sampler, 1);
    let mut refused_count = 0;
    for search::Found { name, mut params, cost } in found {
        assert!(cost.work <= MOST_WORK && cost.bytes <= MOST_BYTES);
        let body = serde_json::to_string(&params).unwrap();
        let peak = peak_of(|| {
            let mut group = admit(&sampler, &body, &prompt).unwrap();
            // Some settings together leave no token, which only fails the request.
            _ = step(&sampler, &mut group, &row).and_then(|()| step(&sampler, &mut group, &row));
        });
        assert!(peak <= cost.bytes, "{name} takes {peak} bytes, and its estimate is {cost:?}");

        let (count, most) = match &mut params.beam_width {
            Some(width) => (width, 32),
            None => (params.n.as_mut().unwrap(), 128),
        };
        if *count < most {
            *count += 1;
            let Err(ParamsError::Invalid { field, value, .. }) = sampler.group(&params, &prompt)
            else {
                panic!("{name} is admitted with one more sample");
            };
            assert!(value.contains("of the request's"), "{name}: {field} is {value}");
            refused_count += 1;
        }
    }
    assert!(refused_count > 40, "{refused_count}");
}

#[test]
fn the_search_has_every_parameter_that_is_not_known_to_be_cheap() {
    // These only choose among the values of other settings, or are paid for by a setting that the search has.
    const CHEAP: &str = "adaptive_decay bad_words_in_output_only ban_eos beam_width best_of choice closed_objects \
        dry_base dry_breaker_ids dry_last_n dynatemp_exponent early_stop_threshold early_stopping forced_first_token_id \
        forced_last_token_id include_stop_str_in_output length_penalty logprobs_mode max_initial_timestamp_index \
        max_tokens max_total_tokens min_total_tokens mirostat_eta mirostat_renormalize n negative_prompt order \
        parallel_tool_calls penalize_prompt penalty_last_n prompt_logprobs reasoning_end_token_ids renormalize_logits seed \
        skip_special_tokens smoothing_curve structural_tag temp_scaled_logprobs temperature temperature_last \
        tfs_over_survivors thinking_budget_message watermarking xtc_spares_ends";
    let mut covered = BTreeSet::from_iter(CHEAP.split_whitespace().map(String::from));
    let _turn = sampler();
    for knob in search::knobs() {
        covered.extend(knob.levels[0].as_object().unwrap().keys().cloned());
    }
    // `Debug` shows every parameter, one to a line, whether or not it is set.
    let all = format!("{:#?}", SamplingParams::default());
    let all = all.lines().filter_map(|line| Some(line.trim().split_once(':')?.0.to_owned()));
    assert_eq!(BTreeSet::from_iter(all), covered);
}

#[test]
fn a_refusal_names_the_costliest_setting_and_the_count_that_multiplies_it() {
    let sampler = sampler();
    let synth_id = json!({"ngram_len": 5, "keys": Vec::from_iter(0..128)});
    for (settings, field, samples) in [
        (
            json!({"n": 128, "top_p": 0.9, "watermarking_config": synth_id}),
            "watermarking_config",
            "n 128",
        ),
        (json!({"best_of": 64, "tfs": 0.9}), "tfs", "best_of 64"),
        (json!({"n": 128, "return_sampling_mask": true}), "return_sampling_mask", "n 128"),
        (json!({"n": 128, "logprobs": 256}), "logprobs", "n 128"),
    ] {
        let error = sampler.group(&params(&settings), &[1]).unwrap_err().to_string();
        assert!(error.starts_with(field) && error.contains(samples), "{error}");

        let lenient = Sampler::builder(WIDTH)
            .untrusted_limits()
            .max_step_work(u64::MAX)
            .max_request_bytes(u64::MAX);
        lenient.build().group(&params(&settings), &[1]).unwrap();
    }
}

#[test]
fn new_settings_and_a_longer_prompt_are_held_to_the_budget_but_a_snapshot_opens() {
    let _turn = sampler();
    let costly = params(&json!({"n": 64, "tfs": 0.9}));
    let strict = Sampler::builder(WIDTH).untrusted_limits().build();
    let mut group = strict.group(&params(&json!({"n": 64})), &[1]).unwrap();
    assert!(group.running_mut().next().unwrap().set_params(&costly).is_err());

    let group = Sampler::new(WIDTH).group(&costly, &[1]).unwrap();
    strict.restore(&group.running().next().unwrap().snapshot().unwrap()).unwrap();

    let sampler = Sampler::builder(100).max_step_work(100_000).build();
    let mut sequence = sampler.sequence(&params(&json!({"dry_multiplier": 1})), &[1]).unwrap();
    let error = sequence.extend_prompt(&[2; 50_000]).unwrap_err().to_string();
    assert!(error.starts_with("dry_multiplier") && sequence.prompt() == [1], "{error}");
}

#[test]
fn ordinary_requests_are_admitted_and_run() {
    let sampler = sampler();
    let tool = |at: usize| {
        let properties = (0..5).map(|place| {
            (word(5 * at + place, 8), json!({"type": "string", "description": word(at, 40)}))
        });
        json!({"type": "function", "function": {"name": word(at, 9), "parameters": {"properties": Map::from_iter(properties)}}})
    };
    let tools = Value::from_iter((0..500).map(tool));
    let optional = Map::from_iter((0..120).map(|at| (word(at, 9), json!({"type": "integer"}))));
    let schema =
        json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
    for settings in [
        json!({"n": 128, "temperature": 0.7, "top_p": 0.95, "top_k": 40, "logprobs": 5, "stop": ["\n\n"]}),
        json!({"n": 128, "top_p": 0.95}),
        json!({"n": 64, "top_p": 0.95, "presence_penalty": 0.5, "logit_bias": {"5": -100}, "min_tokens": 5}),
        json!({"n": 128, "json_schema": schema, "top_k": 40}),
        json!({"n": 16, "json_schema": schema, "top_p": 0.9, "reasoning_end": "</think>"}),
        json!({"n": 4, "tools": tools, "tool_choice": "required", "top_p": 0.9}),
        json!({"tools": tools, "json_schema": schema}),
        json!({"json_schema": {"type": "object", "properties": optional}, "banned_token_ids": [125]}),
        json!({"n": 4, "watermarking_config": {"ngram_len": 5, "keys": Vec::from_iter(0..9)}}),
        json!({"n": 128, "top_k": 40, "watermarking_config": {"ngram_len": 5, "keys": Vec::from_iter(0..30)}}),
        json!({"n": 8, "dry_multiplier": 0.8, "xtc_probability": 0.5, "tfs": 0.95, "banned_strings": Vec::from_iter((0..2000).map(|at| word(at, 20)))}),
        json!({"beam_width": 32, "max_tokens": 100, "no_repeat_ngram_size": 3, "logprobs": 5}),
    ] {
        if let Err(error) = run(&sampler, &settings, 30) {
            panic!("{error:#} for {:.200}", settings.to_string());
        }
    }
}

#[test]
fn a_key_of_an_argument_that_never_ends_takes_memory_only_in_proportion() {
    let _turn = sampler();
    let format = ToolFormat::QWEN_XML.without_masks();
    let sampler =
        Sampler::builder(WIDTH).vocabulary(workload::Words::new()).tool_format(format).build();
    let mut sequence = sampler.sequence(&params(&json!({"tools": [{"name": "f"}]})), &[1]).unwrap();
    let text = format!("<tool_call><function=f><parameter={}", "k".repeat(10_000));
    let peak = peak_of(|| text.bytes().for_each(|byte| sequence.push(byte.into()).unwrap()));
    assert!(peak < 10 << 20, "{peak}");
}

#[test]
fn samples_do_not_each_copy_the_biases() {
    let sampler = sampler();
    let biases = Map::from_iter((0..WIDTH).map(|id| (id.to_string(), json!(id % 3))));
    let row = row().unwrap();
    for mut settings in [
        json!({"min_tokens": 9, "stop_token_ids": [0]}),
        json!({"begin_banned_token_ids": [5]}),
        json!({"no_repeat_ngram_size": 1}),
        json!({"bad_words_ids": [[1, 2]]}),
    ] {
        (settings["logit_bias"], settings["n"]) = (biases.clone().into(), json!(64));
        let mut group = sampler.group(&params(&settings), &[1]).unwrap();
        let peak = peak_of(|| step(&sampler, &mut group, &row).unwrap());
        // Copies would take 64 MiB. The peak also has each thread's scratch memory, unless an earlier test has grown that.
        assert!(peak < 16 << 20, "{peak}");
    }
}

#[test]
fn masks_that_fit_one_sample_fail_a_request_that_has_many() {
    let sampler = sampler();
    for mut settings in [
        // Each mask of this expression has to try nearly every token.
        json!({"regex": "[a-z]{1,999}!", "banned_token_ids": [33]}),
        // After an `a`, each token that starts with one could end the thinking.
        json!({"regex": "[a-z]*!", "reasoning_end": "aa", "forced_first_token_id": 97}),
    ] {
        run(&sampler, &settings, 3).unwrap();
        settings["n"] = json!(128);
        let error = run(&sampler, &settings, 3).unwrap_err().to_string();
        assert!(error.contains("128 sample(s)"), "{error}");
    }
}

#[test]
fn the_tokens_that_could_end_the_thinking_are_judged_once_for_all_samples_and_steps() {
    // About 20,000 tokens hold this marker, so judging them takes a third of what a step may.
    let settings =
        json!({"n": 32, "regex": "[a-z]*!", "reasoning_end": "q", "allowed_token_ids": [98, 99]});
    run(&sampler(), &settings, 5).unwrap();
}

#[test]
fn the_costliest_grammars_run_or_fail_within_the_memory_of_a_request() {
    let sampler = sampler();
    for (name, settings) in grammars::costliest() {
        let peak = peak_of(|| {
            if let Err(error) = run(&sampler, &settings, 8) {
                let message = error.to_string();
                assert!(!message.contains("panic"), "{name}: {message}");
                // These are large, but are what people really send.
                let is_ordinary = ["structural_tag, 300 triggers", "500 tools"].contains(&name);
                assert!(!is_ordinary || settings["n"] == 32, "{name}: {message}");
            }
        });
        assert!(peak <= 64 << 20, "{name} takes {peak} bytes");
    }
}

#[test]
fn a_trigger_that_most_tokens_would_complete_stays_within_the_work_of_a_step() {
    let settings = json!({
        "grammar": "root ::= [^!]+ \"!\"", "grammar_triggers": ["^[^!]{200,}[a-z]"], "allowed_token_ids": [97, 98],
    });
    run(&sampler(), &settings, 250).unwrap();
}

#[test]
fn the_default_limits_also_bound_a_grammar() {
    let _turn = sampler();
    let sampler = Sampler::builder(WIDTH).vocabulary(workload::Words::new()).build();
    run(&sampler, &json!({"regex": "a"}), 1).unwrap();

    // Each of these classes has hundreds of ranges.
    let peak = peak_of(|| _ = run(&sampler, &json!({"regex": r"\w".repeat(29_000)}), 1));
    assert!(peak < 64 << 20, "{peak}");

    for settings in
        [json!({"regex": r"\w".repeat(400_000)}), json!({"grammar": "start: x\nx: x x | /[a-z]/"})]
    {
        let error = run(&sampler, &settings, 500).unwrap_err().to_string();
        assert!(error.contains("limit"), "{error}");
    }
}

#[test]
fn five_hundred_tools_fit_the_memory_of_a_request_in_every_syntax() {
    let _turn = sampler();
    let tool = |at: usize| {
        let properties = json!({
            word(at, 6): {"type": "string"},
            word(at + 500, 7): {"type": "integer", "minimum": 1, "maximum": 100},
            word(at + 1000, 8): {"enum": ["newest", "oldest", word(at, 5)]},
            word(at + 1500, 9): {"type": "array", "items": {"type": "string"}},
            word(at + 2000, 10): {"type": "boolean"},
        });
        json!({"name": word(at, 9), "parameters": {"properties": properties}})
    };
    let settings =
        json!({"tools": Value::from_iter((0..500).map(tool)), "tool_choice": "required", "n": 4});
    for (name, format) in [
        ("hermes", ToolFormat::HERMES),
        ("qwen-xml", ToolFormat::QWEN_XML),
        ("pythonic", ToolFormat::PYTHONIC),
        ("gemma-4", ToolFormat::GEMMA_4),
    ] {
        let builder = Sampler::builder(WIDTH).vocabulary(workload::Words::new());
        let sampler = builder.tool_format(format).untrusted_limits().build();
        run(&sampler, &json!({"regex": "a"}), 1).unwrap();
        let peak = peak_of(|| run(&sampler, &settings, 60).unwrap());
        assert!(peak <= 64 << 20, "{name} takes {peak} bytes");
    }
}

#[test]
fn the_operators_mark_is_paid_for_only_by_further_samples() {
    let _turn = sampler();
    let mark =
        params(&json!({"watermarking_config": {"ngram_len": 5, "keys": Vec::from_iter(0..30)}}));
    let builder = Sampler::builder(WIDTH).vocabulary(workload::Words::new()).untrusted_limits();
    let sampler = builder.watermark(&mark).unwrap().build();
    sampler.group(&params(&json!({"json_schema": {}, "n": 2})), &[1]).unwrap();
    let error = sampler.group(&params(&json!({"n": 16})), &[1]).unwrap_err().to_string();
    assert!(error.starts_with("n is") && !error.contains("watermark"), "{error}");
}

#[test]
fn verdicts_that_go_past_the_budget_leave_none_for_the_other_samples() {
    /// The first token is `!`, and every other starts with the marker that opens the thinking.
    struct Openers(Vec<String>);
    impl Vocabulary for Openers {
        fn token_bytes(&self, id: u32) -> Option<&[u8]> {
            self.0.get(id as usize).map(String::as_bytes)
        }
        fn encode(&self, _: &str) -> Result<Vec<u32>, BoxError> {
            Ok(vec![1])
        }
    }

    let _turn = sampler();
    let pieces = ["!".into(), "<".into()].into_iter().chain((2..WIDTH).map(|at| format!("<{at}")));
    let sampler =
        Sampler::builder(WIDTH).vocabulary(Openers(pieces.collect())).untrusted_limits().build();
    let settings = json!({"reasoning_start": "<", "reasoning_end": "!!", "regex": "!+", "n": 2});
    let group = admit(&sampler, &settings.to_string(), &[0]).unwrap();
    let at_start = group.running().next().unwrap();
    let mut in_answer = at_start.clone();
    in_answer.push(0).unwrap();
    let row = row().unwrap();
    let fails = |sequence| sampler.sample(&row, [sequence]).unwrap()[0].is_err();

    // Preparing a mask starts the count of a step.
    sampler.prepare_masks([&in_answer]);
    assert!(!fails(&in_answer));
    assert!(fails(at_start));
    assert!(fails(&in_answer));
}
