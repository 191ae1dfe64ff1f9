//! Files as people save them, and the limits on what is read.

use sampling_params::{Dialect, SamplingParams};

fn parse(text: &str, dialect: Dialect) -> SamplingParams {
    let parsed = SamplingParams::parse(text, dialect).unwrap();
    assert_eq!(parsed.warnings, [], "{text}");
    parsed.params
}

fn error(text: &str, dialect: Dialect) -> String {
    SamplingParams::parse(text, dialect).unwrap_err().to_string()
}

#[test]
fn every_dialect_reads_a_messy_file_like_a_clean_one() {
    for name in ["native", "hf", "openai", "aphrodite", "llama.cpp", "ollama", "textgen"] {
        let dialect: Dialect = name.parse().unwrap();
        assert_eq!(dialect.to_string(), name);
        let read = |text: &str| SamplingParams::parse(text, dialect).unwrap();
        let clean = read(r#"{"top_p": 0.5, "top_k": 40, "seed": 3}"#);
        for messy in [
            "\u{feff}// mine\r\n{\"top_p\": 5e-1, /* a \"quote\" */ \"top_k\": 40.0, # too\r\n\"seed\": 3, \"min_p\": null,}",
            "/* {\n} */ {\"model\": \"a//b#c\", \"top_p\": 0.5, \"top_k\": 4e1, \"seed\": 3}",
            "\u{feff}# mine\r\n\r\ntop_p: 5e-1 # half\r\ntop_k: 40.0\r\nseed: 3\r\nmin_p: ~\r\n",
            "// mine\r{\"top_p\": 0.5, \"top_k\": 40, \"seed\": 3}",
            "# mine\rtop_p: .5\rtop_k: 40\rseed: 3\r",
            "top_p = 5e-1 # half\r\ntop_k = 40.0\r\nseed = 3\r\n",
        ] {
            assert_eq!(read(messy), clean, "{name}: {messy}");
        }
    }
}

#[test]
fn syntax_errors_name_the_format_and_the_line() {
    for (text, format) in [
        ("{\n\"top_k\" 1}", "JSON"),
        ("// half\n{\"top_p\": 1/2,\n}", "JSON"),
        ("/* one\n */ {\"top_p\": 0,5}", "JSON"),
        ("top_k = 1\ntop_p =", "TOML"),
        ("top_k: 1\ntop_k: 2", "YAML"),
        ("FROM x\nPARAMETERS top_k 1", "Modelfile"),
        ("FROM x\nPARAMETER top_k", "Modelfile"),
        ("FROM x\nSYSTEM \"\"\"open\nPARAMETER top_k 1", "Modelfile"),
    ] {
        let message = error(text, Dialect::Ollama);
        assert!(message.contains(format) && message.contains("line 2"), "{text}: {message}");
    }
}

#[test]
fn only_a_modelfiles_own_parameter_lines_count() {
    let modelfile = "\u{feff}# mine\r\nfrom x\r\nTEMPLATE \"\"\"{{ .System }} \"a\"\r\nPARAMETER top_k 1\r\n\"\"\"\r\n\
        MESSAGE user \"two\nPARAMETER top_k 2\"\n\tparameter  top_k\t10 # ten\nPARAMETER top_k 10\nPARAMETER temperature \"5e-1\"";
    assert_eq!(parse("PARAMETER top_k 1\nPARAMETER top_k 2", Dialect::Ollama).top_k, Some(2));
    assert_eq!(parse("FROM x\rPARAMETER top_k 3", Dialect::Ollama).top_k, Some(3));
    let request = r#"{"model": "x", "options": {"top_k": 10, "temperature": 0.5}}"#;
    assert_eq!(parse(modelfile, Dialect::Ollama), parse(request, Dialect::Ollama));
    assert_eq!(
        parse("template: x\ntop_k: 10\ntemperature: 0.5", Dialect::Ollama),
        parse(request, Dialect::Ollama)
    );
    assert_eq!(
        error(modelfile, Dialect::Native),
        "dialect is native, but must be ollama for a Modelfile"
    );

    let stops = SamplingParams::parse("PARAMETER stop \"a\"\nPARAMETER stop b", Dialect::Ollama);
    assert_eq!(stops.unwrap().params.stop.unwrap(), ["a", "b"]);
}

#[test]
fn nesting_stops_at_64_levels() {
    for key in [r#"{"messages": "#, "messages: ", "messages = "] {
        let end = if key.starts_with('{') { "}" } else { "" };
        let nested = |lists: usize| format!("{key}{}{}{end}", "[".repeat(lists), "]".repeat(lists));
        assert_eq!(parse(&nested(63), Dialect::Native), SamplingParams::default());
        for lists in [64, 100_000] {
            assert!(error(&nested(lists), Dialect::Native).contains("not valid"), "{key}{lists}");
        }
    }
}

#[test]
fn size_is_limited_well_above_real_use() {
    let ids = |count: usize| format!("{:?}", vec![7; count]);
    for text in [
        format!(r#"{{"banned_token_ids": {}}}"#, ids(300_000)),
        format!("banned_token_ids: {}", ids(300_000)),
    ] {
        assert_eq!(parse(&text, Dialect::Native).banned_token_ids.unwrap().len(), 300_000);
    }
    let message = error(&format!(r#"{{"messages": {}}}"#, ids(1 << 21)), Dialect::Native);
    assert!(message.contains("limit of 2097152 values"), "{message}");
    assert_eq!(
        error(&" ".repeat((16 << 20) + 1), Dialect::Native),
        "the settings document is 16777217 bytes, but must be at most 16777216"
    );
    let breakers = format!("dry_sequence_breakers: {:?}", vec!["a"; 257]);
    assert!(error(&breakers, Dialect::Native).ends_with("at most 256 texts"));
}

#[test]
fn yaml_aliases_work_but_cannot_explode() {
    let params = parse("stop_token_ids: &ids [1, 2]\nbanned_token_ids: *ids", Dialect::Native);
    assert_eq!(params.banned_token_ids, Some(vec![1, 2]));

    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    let many_values = "a0: &a0 [x]\n".to_owned() + &(1..12).map(level).collect::<String>();
    let much_text = format!("a0: &a0 {}\n{}{}", "x".repeat(1 << 20), level(1), level(2));
    for text in [many_values, much_text] {
        let message = error(&text, Dialect::Native);
        assert!(message.contains("YAML") && message.len() < 500, "{message}");
    }
}

#[test]
fn a_named_format_is_read_as_that_format_alone() {
    use sampling_params::Format::{Json, Modelfile, Toml, Yaml};
    let documents = [
        (Json, r#"{"top_k": 5}"#),
        (Yaml, "{top_k: 5}"),
        (Toml, "top_k = 5"),
        (Modelfile, "PARAMETER top_k 5"),
    ];
    for (written, text) in documents {
        for (named, _) in documents {
            let top_k =
                SamplingParams::parse_as(text, Dialect::Ollama, named).map(|it| it.params.top_k);
            let is_readable = named == written || (written, named) == (Json, Yaml);
            assert_eq!(top_k.ok(), is_readable.then_some(Some(5)), "{text} as {named:?}");
        }
    }
}

#[test]
fn a_modelfile_gives_its_messages_and_refuses_an_unknown_role() {
    use sampling_params::Modelfile;
    let text =
        "\u{feff}from x\r\nSYSTEM a\r\nsystem \"\"\"b\r\nc\"\"\"\r\nMESSAGE User d e\r\nTEMPLATE f";
    let file = Modelfile::parse(text).unwrap().unwrap();
    assert_eq!(file.system.unwrap(), "b\nc");
    assert_eq!(file.messages, [("user".to_owned(), "d e".to_owned())]);
    assert_eq!(file.other_instructions, ["FROM", "TEMPLATE"]);
    assert_eq!(
        Modelfile::parse("MESSAGE usr hi").unwrap_err().to_string(),
        "the role of a MESSAGE is \"usr\", but must be system, user or assistant"
    );
}
