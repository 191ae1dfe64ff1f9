//! What the operator sets on the builder.

use sampling_engine::{LogprobsMode, Sampler};

use crate::{params, tensor, toy};

#[test]
fn each_limit_admits_its_value_and_refuses_the_next_by_name() {
    let limited =
        toy::sampler(20).max_n(2).max_best_of(3).max_beam_width(4).max_logprobs(1).max_top_k(6);
    let sampler = limited.max_list_len(2).max_stop_bytes(3).build();
    for (field, admitted, refused) in [
        ("n", "2", "3"),
        ("best_of", "3", "4"),
        ("beam_width", "4", "5"),
        ("logprobs", "1", "2"),
        ("logprobs", "0", "-1"),
        ("prompt_logprobs", "1", "2"),
        ("logprob_token_ids", "[1]", "[1, 2]"),
        ("top_k", "6", "7"),
        ("allowed_token_ids", "[1, 2]", "[1, 2, 3]"),
        ("banned_token_ids", "[1, 2]", "[1, 2, 3]"),
        ("begin_banned_token_ids", "[1, 2]", "[1, 2, 3]"),
        ("dry_breaker_ids", "[1, 2]", "[1, 2, 3]"),
        ("stop_token_ids", "[1, 2]", "[1, 2, 3]"),
        ("logit_bias", "{1: 1, 2: 1}", "{1: 1, 2: 1, 3: 1}"),
        ("bad_words_ids", "[[1, 2]]", "[[1, 2], [3]]"),
        ("bad_words", "[]", "[abc]"),
        ("stop", "[a, b]", "[a, b, c]"),
        ("stop", "[a, bc]", "[ab, cd]"),
    ] {
        let group = |value| sampler.group(&params(&format!("{field}: {value}")), &[1]);
        assert!(group(admitted).is_ok(), "{field}");
        let error = group(refused).unwrap_err().to_string();
        assert!(
            error.contains(&format!("{field} is ")) && error.ends_with("this sampler's limit"),
            "{error}"
        );
    }
    assert!(Sampler::new(20).group(&params("n: 1000000000000"), &[]).is_err());
}

#[test]
fn the_default_mode_gives_way_to_the_requests() {
    let sampler = Sampler::builder(2).logprobs_mode(LogprobsMode::RawLogits).build();
    let value = |more: &str| {
        let sequence = sampler.sequence(&params(&format!("logprobs: 0\n{more}")), &[]).unwrap();
        sampler
            .sample(&tensor(&[3f32, 3.0]), [&sequence])
            .unwrap()
            .remove(0)
            .unwrap()
            .logprobs
            .unwrap()
            .logprob
    };
    let half = 0.5f32.ln();
    assert_eq!(
        ["", "logprobs_mode: raw_logprobs", "temp_scaled_logprobs: true"].map(value),
        [3.0, half, half]
    );
}

#[test]
fn forced_greedy_keeps_the_penalties_and_names_what_it_overrides() {
    let sampler = Sampler::builder(3).force_greedy(true).build();
    let settings = params(
        "temperature: 9\nxtc_probability: 1\nmirostat: 2\nrepetition_penalty: 2\ntemperature_last: true",
    );
    let first = sampler.sequence(&settings, &[0]).unwrap();
    let forks: Vec<_> = (0..50).map(|stream| first.fork(stream)).collect();
    let rows = sampler.sample(&tensor(&[[3f32, 2.0, 1.9]; 50]), &forks).unwrap();
    assert!(rows.into_iter().all(|row| row.unwrap().token == 1));
    let warnings: Vec<String> = first.warnings().iter().map(ToString::to_string).collect();
    assert_eq!(
        warnings,
        ["temperature", "xtc", "mirostat"]
            .map(|key| format!("{key} has no effect: this sampler always decodes greedily"))
    );
}
