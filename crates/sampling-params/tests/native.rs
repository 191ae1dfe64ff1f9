//! The native dialect: formats, errors and the order of stages.

use sampling_params::plan::Plan;
use sampling_params::{Dialect, SamplingParams, Stage, Warning};

fn parse(text: &str) -> SamplingParams {
    SamplingParams::parse(text, Dialect::Native).unwrap().params
}

fn error(text: &str) -> String {
    SamplingParams::parse(text, Dialect::Native).unwrap_err().to_string()
}

#[test]
fn every_format_reads_alike() {
    let expected = SamplingParams::builder()
        .temperature(0.5)
        .top_k(40)
        .logit_bias([(7, f32::NEG_INFINITY)])
        .build()
        .unwrap();
    for text in [
        r#"{"temperature": 0.5, "top_k": 40, "logit_bias": {"7": "-inf"}}"#,
        "\u{feff}{\r\n\"temperature\": 5e-1, \"top_k\": 40.0, \"top_p\": null, \"logit_bias\": {\"7\": -1e99}}\r\n",
        "# a = b\ntemperature: 5e-1\ntop_k: 40\ntop_p:\nlogit_bias:\n  7: -.inf\n",
        "---\ntemperature: .5 # cool = good\ntop_k: 40.0\nlogit_bias: {'7': -.inf}\n",
        "# note: cool\ntemperature = 0.5\ntop_k = 40\n[logit_bias]\n7 = -inf\n",
    ] {
        assert_eq!(parse(text), expected, "{text}");
    }
    assert_eq!(parse("[logit_bias]\n7 = -inf").logit_bias, expected.logit_bias);
}

#[test]
fn an_empty_document_sets_nothing() {
    for text in ["", "{}", "# nothing\n", "null"] {
        assert_eq!(parse(text), SamplingParams::default());
    }
}

#[test]
fn errors_name_the_field_the_value_and_the_range() {
    for (text, message) in [
        ("temperature: -1", "temperature is -1.0, but must be finite and at least 0"),
        ("temperature: 1e39", "temperature is inf, but must be finite and at least 0"),
        ("temperature: hot", "temperature is \"hot\", but must be a number"),
        ("top_p: 1.5", "top_p is 1.5, but must be from 0 to 1"),
        ("min_p: .nan", "min_p is NaN, but must be from 0 to 1"),
        ("top_k: -2", "top_k is -2, but must be a whole number, at least -1 (0 and -1 are off)"),
        ("top_k: 2.5", "top_k is 2.5, but must be a whole number, at least -1 (0 and -1 are off)"),
        ("repetition_penalty: 1e-60", "repetition_penalty is 0.0, but must be finite and above 0"),
        ("presence_penalty: .inf", "presence_penalty is inf, but must be finite"),
        ("frequency_penalty: -.inf", "frequency_penalty is -inf, but must be finite"),
        ("penalty_last_n: -1", "penalty_last_n is -1, but must be a whole number, at least 0"),
        ("max_tokens: 0", "max_tokens is 0, but must be a whole number, at least 1"),
        ("min_keep: -3", "min_keep is -3, but must be a whole number, at least 1"),
        ("penalize_prompt: no", "penalize_prompt is \"no\", but must be true or false"),
        (
            "logit_bias: {4: .inf}",
            "logit_bias[4] is inf, but must be finite, or -inf to ban the token",
        ),
        ("logit_bias: {'4': 1, '04': 2}", "logit_bias has token id 4 more than once"),
        ("stop_token_ids: 2", "stop_token_ids is 2, but must be a list"),
        (
            "banned_token_ids: [-1]",
            "a token id in banned_token_ids is -1, but must be a whole number from 0 to 4294967295",
        ),
        (
            "allowed_token_ids: []",
            "allowed_token_ids is [], but must be at least one id, or no token could be drawn",
        ),
        ("dry_base: -0.5", "dry_base is -0.5, but must be finite and at least 0"),
        (
            "dry_allowed_length: 0",
            "dry_allowed_length is 0, but must be a whole number, at least 1",
        ),
        ("min_tokens: -1", "min_tokens is -1, but must be a whole number, at least 0"),
        ("smoothing_curve: 11", "smoothing_curve is 11.0, but must be from 1 to 10"),
        ("adaptive_decay: 1", "adaptive_decay is 1.0, but must be from 0 to 0.99"),
        ("mirostat: 3", "mirostat is 3, but must be 0 (off), 1 or 2"),
        ("bad_words_ids: [[]]", "an entry in bad_words_ids is [], but must be at least one id"),
        ("bad_words: ['']", "an entry in bad_words is \"\", but must be at least one character"),
        ("bad_words: [7]", "an entry in bad_words is 7, but must be text in quotes"),
        (
            "dynatemp_min: 2\ndynatemp_max: 1",
            "dynatemp_max is 1.0, but must be at least dynatemp_min, 2.0, or 0 for off",
        ),
        (
            "mirostat: 2\nadaptive_target: 0.5",
            "mirostat 2 and adaptive_target 0.5 cannot both be set: only one of them can choose the token",
        ),
        ("order: [top_k, top_k]", "order has top_k more than once"),
        ("temprature: 1", "unknown parameter temprature; the nearest name is temperature"),
        ("top_kk: null", "unknown parameter top_kk; the nearest name is top_k"),
        ("Top-P: 1", "unknown parameter Top-P; the nearest name is top_p"),
        (r#"{"top_k": 1, "top_k": 2}"#, "the settings document has top_k more than once"),
        ("[1, 2]", "the settings document is a list of 2, but must be a map of names to values"),
    ] {
        assert_eq!(error(text), message);
    }
    assert!(error("order: [topk]").contains("\"topk\", but must be one of penalties, dry"));
    let seed_error = error(r#"{"seed": 18446744073709551616}"#);
    assert!(seed_error.starts_with("seed is 1.8"));
    assert!(seed_error.contains("from 0 to 18446744073709551615"));
}

#[test]
fn values_are_checked_after_rounding_to_f32() {
    assert_eq!(parse("top_p: 1.00000001").top_p, Some(1.0));
}

#[test]
fn ids_are_checked_against_the_vocabulary() {
    for (field, value) in [
        ("allowed_token_ids", "[9]"),
        ("banned_token_ids", "[9]"),
        ("stop_token_ids", "[9]"),
        ("logit_bias", "{9: 1}"),
        ("bad_words_ids", "[[9, 1]]"),
        ("begin_banned_token_ids", "[9]"),
        ("dry_breaker_ids", "[9]"),
        ("forced_first_token_id", "9"),
        ("forced_last_token_id", "9"),
    ] {
        let params = parse(&format!("{field}: {value}"));
        assert!(Plan::compile(&params, 10).is_ok());
        assert_eq!(
            Plan::compile(&params, 9).unwrap_err().to_string(),
            format!("{field} has token id 9, but ids must be below the vocabulary size, 9")
        );
    }
}

#[test]
fn only_stages_that_are_on_run() {
    use Stage::{MinP, Penalties, Temperature, TopK, TopP};
    let all = "presence_penalty: 1\ntop_k: 5\ntop_p: 0.5\nmin_p: 0.1\n";
    for (text, stages) in [
        ("temperature: 1\ntop_k: -1\ntop_p: 1\nmin_p: 0\nrepetition_penalty: 1".to_owned(), vec![]),
        ("presence_penalty: 1\npenalty_last_n: 0".to_owned(), vec![]),
        (format!("{all}temperature: 2"), vec![Penalties, Temperature, TopK, TopP, MinP]),
        (
            format!("{all}temperature: 2\ntemperature_last: true"),
            vec![Penalties, TopK, TopP, MinP, Temperature],
        ),
        (format!("{all}temperature: 0"), vec![Penalties, Temperature]),
        (
            format!("{all}temperature: 0\norder: [min_p, xtc, penalties]"),
            vec![MinP, Penalties, Temperature],
        ),
        (format!("{all}temperature: 2\norder: [min_p]\ntemperature_last: true"), vec![MinP]),
    ] {
        assert_eq!(parse(&text).stages(), stages, "{text}");
    }
}

#[test]
fn a_stage_left_out_of_the_order_warns() {
    let warnings = |text| SamplingParams::parse(text, Dialect::Native).unwrap().warnings;
    assert_eq!(
        warnings("top_k: 5\ntop_p: 0.5\norder: [top_k]"),
        [Warning::LeftOutOfOrder(Stage::TopP)]
    );
    assert_eq!(
        warnings("temperature: 2\norder: []"),
        [Warning::LeftOutOfOrder(Stage::Temperature)]
    );
    assert_eq!(warnings("temperature: 0\ntop_p: 1\norder: []"), []);
}

#[test]
fn numbers_are_read_as_serde_jsons_arbitrary_precision_delivers_them() {
    let number = |digits| format!(r#"{{"$serde_json::private::Number": "{digits}"}}"#);
    let text = format!(r#"{{"top_p": {}, "top_k": {}}}"#, number("0.5"), number("40"));
    assert_eq!(parse(&text), parse("top_p: 0.5\ntop_k: 40"));
}

#[test]
fn no_number_takes_a_nan() {
    let mut numbers = 0;
    for stored in
        [include_str!("stored/every-field.json"), include_str!("stored/every-sampler.json")]
    {
        let fields: serde_json::Map<_, _> = serde_json::from_str(stored).unwrap();
        for (name, _) in fields.iter().filter(|(_, value)| value.is_f64()) {
            assert!(error(&format!("{name}: .nan")).starts_with(&format!("{name} is NaN")));
            numbers += 1;
        }
    }
    assert_eq!(numbers, 26);
}

#[test]
fn neutral_values_turn_the_rarer_stages_off() {
    let off = "dry_multiplier: 1\ndry_last_n: 0\ndynatemp_min: 1\ndynatemp_max: 0\ntop_n_sigma: 0\ntop_h: 1\n\
        top_a: 0\ntfs: 1\neta_cutoff: 0\nepsilon_cutoff: 0\ntypical_p: 1\nsmoothing_factor: 0\nxtc_probability: 0";
    assert_eq!(parse(off).stages(), []);
}

#[test]
fn settings_that_defeat_each_other_warn() {
    for (text, start) in [
        ("temperature: 0\ndynatemp_max: 2", "temperature has no effect"),
        ("forced_last_token_id: 2", "forced_last_token_id has no effect"),
        ("adaptive_target: 0.5\nxtc_probability: 1", "adaptive_target draws from the far tail"),
    ] {
        let warnings = SamplingParams::parse(text, Dialect::Native).unwrap().warnings;
        assert!(
            matches!(&warnings[..], [only] if only.to_string().starts_with(start)),
            "{warnings:?}"
        );
    }
    assert_eq!(
        parse("adaptive_target: 0.5\nmin_p: 0.1\nforced_last_token_id: 2\nmax_tokens: 5")
            .warnings(),
        []
    );
}
