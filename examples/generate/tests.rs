//! The whole program, on a tiny model with random weights and one letter for each token.

use runner::serving::Request;
use serde_json::{Value, json};

use super::*;

fn piped(text: &str) -> Input {
    Input { reader: Box::new(io::Cursor::new(text.to_owned())), is_terminal: false }
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    super::run(flags, piped(""), &Interrupt::default(), out)
}

const TINY_LLAMA: &str = "tests/data/tiny-llama";

fn generate(arguments: &[&str]) -> Result<String> {
    let flags = Flags::try_parse_from([&["generate", "--model", TINY_LLAMA], arguments].concat())?;
    let mut out = Vec::new();
    run(&flags, &mut out)?;
    Ok(String::from_utf8(out)?)
}

fn lines(arguments: &[&str]) -> Vec<Value> {
    let text = generate(&[&["--json"], arguments].concat()).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn with_file(settings: &str, arguments: &[&str]) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, settings).unwrap();
    lines(&[&["--prompt", "b", "--params", file.path().to_str().unwrap()], arguments].concat())
        .remove(0)["choices"][0]
        .take()
}

const WARM: [&str; 4] = ["--temperature", "1.5", "--seed", "3"];

#[test]
fn the_chat_template_applies_unless_raw() {
    assert_eq!(lines(&["--prompt", "b c"])[0]["prompt"], json!([1, 19, 4, 5, 3]));
    assert_eq!(lines(&["--prompt", "b c", "--raw"])[0]["prompt"], json!([4, 5]));
}

#[test]
fn a_batch_gives_each_prompt_what_it_gets_alone() {
    let prompts = ["b", "c d e f g h i", "z y"].map(|prompt| ["--prompt", prompt]);
    let alone: Vec<Value> =
        prompts.iter().flat_map(|prompt| lines(&[&WARM[..], prompt].concat())).collect();
    assert_eq!(lines(&[&WARM, prompts.as_flattened()].concat()), alone);

    let text = |index: usize| alone[index]["choices"][0]["text"].as_str().unwrap();
    let streamed = generate(&[&WARM, prompts.as_flattened()].concat()).unwrap();
    assert_eq!(
        streamed,
        format!("> b\n{}\n\n> c d e f g h i\n{}\n\n> z y\n{}\n", text(0), text(1), text(2))
    );
}

#[test]
fn the_seed_decides_the_text() {
    let text = |seed| generate(&["--prompt", "b", "--temperature", "1.5", "--seed", seed]).unwrap();
    assert_eq!(text("1"), text("1"));
    assert_ne!(text("1"), text("18446744073709551615"));
}

#[test]
fn flags_win_over_the_file_and_the_file_over_the_model() {
    let settings = "allowed_token_ids: [7]\nmax_tokens: 3";
    assert_eq!(
        with_file(settings, &[]),
        json!({"tokens": [7, 7, 7], "text": "eee", "finish_reason": "length"})
    );
    assert_eq!(with_file(settings, &["--max-tokens", "1"])["tokens"], json!([7]));
    // The model's own stop token is 2.
    assert_eq!(
        with_file("allowed_token_ids: [2]", &[]),
        json!({"tokens": [2], "text": "", "finish_reason": "stop"})
    );
    assert_eq!(
        with_file("allowed_token_ids: [2]\nstop_token_ids: []\nmax_tokens: 2", &[])["tokens"],
        json!([2, 2])
    );
}

#[test]
fn generation_stays_inside_the_context_and_the_tokenizers_vocabulary() {
    let choice = with_file("stop_token_ids: []\ntemperature: 100\nseed: 1", &[]);
    let tokens: Vec<u32> = serde_json::from_value(choice["tokens"].clone()).unwrap();
    assert_eq!(tokens.len(), 64 - 4);
    assert!(tokens.iter().all(|&token| token < 29));
}

#[test]
fn prompt_logprobs_score_the_token_that_greedy_decoding_chooses_highest() {
    let first =
        lines(&["--raw", "--prompt", "b c", "--max-tokens", "1"]).remove(0)["choices"][0].take();
    let prompt = format!("b c {}", first["text"].as_str().unwrap());
    let line = lines(&["--raw", "--prompt", &prompt, "--prompt-logprobs", "1"]).remove(0);
    assert_eq!(line["prompt_logprobs"][0], Value::Null);
    assert_eq!(
        line["prompt_top_logprobs"][2],
        json!([[first["tokens"][0], line["prompt_logprobs"][2]]])
    );
}

#[test]
fn bad_input_is_named() {
    let long_prompt = "a ".repeat(64);
    for (arguments, message) in [
        (&["--prompt", "b", "--top-p", "1.5"][..], "top_p is 1.5, but must be from 0 to 1"),
        (&["--prompt", "b", "--temperature", "-1"], "temperature is -1.0"),
        (&["--prompt", "b", "--temperature", "nan"], "must be a finite number"),
        (&["--prompt", "b", "--params", "missing.json"], "cannot read missing.json"),
        (&["--prompt", "b", "--cpu", "--dtype", "bf16"], "must be f32 or f16 on the CPU"),
        (&["--prompt", "", "--raw"], "the prompt has 0 tokens"),
        (
            &["--prompt", &long_prompt, "--raw"],
            "the prompt has 64 tokens, but must have from 1 to 63",
        ),
    ] {
        let error = format!("{:#}", generate(arguments).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn text_parameters_use_the_models_tokenizer() {
    let first_word = |arguments: &[&str]| {
        let line = lines(&[&["--prompt", "b", "--max-tokens", "1"], arguments].concat()).remove(0);
        line["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let favourite = first_word(&[]);
    assert_ne!(first_word(&["--bad-words", &favourite]), favourite);
}

#[test]
fn a_stop_string_cuts_the_text_and_is_named() {
    let arguments =
        [&WARM[..], &["--prompt", "b", "--min-tokens", "0", "--max-tokens", "12"]].concat();
    let whole = lines(&arguments)[0]["choices"][0]["text"].as_str().unwrap().to_owned();
    let stop = &whole[3..6];
    let arguments = [&arguments[..], &["--stop", stop]].concat();
    let (choice, kept) =
        (lines(&arguments)[0]["choices"][0].take(), &whole[..whole.find(stop).unwrap()]);
    assert_eq!(
        [&choice["text"], &choice["finish_reason"], &choice["stop_reason"]],
        [kept, "stop", stop]
    );
    assert_eq!(generate(&arguments).unwrap(), format!("{kept}\n"));
}

#[test]
fn several_samples_start_with_the_single_one() {
    let choices = |more: &[&str]| {
        lines(&[&WARM[..], &["--prompt", "b c"], more].concat())[0]["choices"].take()
    };
    let several = choices(&["-n", "3"]);
    assert_eq!(several[0], choices(&[])[0]);
    assert!(several[0] != several[1] && several[1] != several[2]);
}

#[test]
fn a_beams_score_is_the_mean_of_its_logprobs_read_afresh() {
    let search = [
        "--raw",
        "--prompt",
        "b c",
        "--beam-width",
        "4",
        "-n",
        "3",
        "--max-tokens",
        "6",
        "--logprobs",
        "0",
    ];
    let line = lines(&[&search[..], &["--min-tokens", "6"]].concat()).remove(0);
    assert_eq!(line["choices"].as_array().unwrap().len(), 3);
    let model =
        Model::load(&Flags::parse_from(["", "--model", TINY_LLAMA, "--prompt", ""]).model).unwrap();
    let sampler = model.sampler().build();
    let params = sampling_engine::SamplingParams::builder()
        .prompt_logprobs(0)
        .max_tokens(1)
        .build()
        .unwrap();

    for choice in line["choices"].as_array().unwrap() {
        // A wrongly reordered cache would have given the beam other logits.
        let tokens: Vec<u32> = serde_json::from_value(choice["tokens"].clone()).unwrap();
        let mut request =
            Request::new(&sampler, &params, &[&[4, 5], &tokens[..]].concat()).unwrap();
        Engine::new(&model, &sampler, 64).step([&mut request]).unwrap();
        let sum: f32 =
            request.prompt_logprobs.unwrap()[1..].iter().map(|scored| scored.logprob).sum();
        approx::assert_abs_diff_eq!(
            choice["score"].as_f64().unwrap(),
            f64::from(sum) / 6.0,
            epsilon = 1e-4
        );
        approx::assert_abs_diff_eq!(
            choice["cumulative_logprob"].as_f64().unwrap(),
            f64::from(sum),
            epsilon = 1e-3
        );
    }
    let text = generate(&search).unwrap();
    assert!(text.starts_with("--- completion 1, score -") && text.contains("  rank "), "{text}");
}

#[test]
fn the_grammar_flags_decide_the_text() {
    let text = |more: &[&str]| generate(&[&WARM[..], &["--prompt", "b"], more].concat());
    assert_eq!(text(&["--regex", "a{2}z"]).unwrap(), "aaz\n");
    assert!(
        ["yes\n", "no\n"].contains(&text(&["--choice", "yes", "--choice", "no"]).unwrap().as_str())
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    let with_schema = |schema: &str| {
        std::fs::write(&file, schema).unwrap();
        text(&["--json-schema", file.path().to_str().unwrap()])
            .map_err(|error| format!("{error:#}"))
    };
    assert_eq!(with_schema("\u{feff}{\"type\": \"null\"}\r\n").unwrap(), "null\n");
    assert!(with_schema("{").unwrap_err().contains("valid JSON"));
    assert!(with_schema(r#"{"type": "nul"}"#).unwrap_err().contains("json_schema is invalid"));
}

#[test]
fn the_thinking_flags_decide_whether_the_budgets_message_is_forced() {
    let text = |start: &str| {
        #[rustfmt::skip]
        let arguments = [
            "--prompt", "b", "--max-tokens", "3", "--reasoning-start", start, "--reasoning-end", "z",
            "--thinking-budget", "0", "--thinking-budget-message", "o k",
        ];
        generate(&arguments).unwrap()
    };
    // This model's template ends with "a", which thus leaves the thinking open.
    assert_eq!(text("a"), "okz\n");
    assert_ne!(text("y"), "okz\n");
}

#[test]
fn the_tool_format_flag_takes_and_lists_every_name() {
    let parse = |flag: &str| Flags::try_parse_from(["generate", flag]);
    let names = sampling_engine::ToolFormat::NAMES;
    for name in names {
        parse(&format!("--tool-format={name}")).unwrap();
    }
    for flag in ["--help", "--tool-format=qwen"] {
        let message = parse(flag).unwrap_err().to_string();
        assert!(names.iter().all(|name| message.contains(name)), "{message}");
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn hot_generations_of_a_real_model_fit_a_nested_schema() {
    const SCHEMA: &str = "examples/generate/person.schema.json";
    let mut schemas = boon::Schemas::new();
    let schema = boon::Compiler::new().compile(SCHEMA, &mut schemas).unwrap();
    assert!(
        schemas
            .validate(&json!({"name": "", "age": 1, "address": {}, "pets": []}), schema)
            .is_err()
    );

    #[rustfmt::skip]
    let flags = Flags::parse_from([
        "generate", "--json", "--prompt", "Describe a person and their pets in JSON.", "--json-schema", SCHEMA,
        "--temperature", "1.2", "--top-k", "0", "--seed", "1", "-n", "20", "--max-tokens", "150",
    ]);
    let mut out = Vec::new();
    run(&flags, &mut out).unwrap();
    let choices = serde_json::from_slice::<Value>(&out).unwrap()["choices"].take();
    let (complete, cut): (Vec<&Value>, Vec<&Value>) =
        choices.as_array().unwrap().iter().partition(|choice| choice["finish_reason"] == "stop");
    for text in complete.iter().map(|choice| choice["text"].as_str().unwrap()) {
        assert!(schemas.validate(&serde_json::from_str(text).unwrap(), schema).is_ok(), "{text}");
    }
    assert!(cut.iter().all(|choice| choice["finish_reason"] == "length"
        && choice["tokens"].as_array().unwrap().len() == 150));
    println!("{} are valid, and {} ended by max_tokens", complete.len(), cut.len());
    assert!(complete.len() + cut.len() == 20 && complete.len() >= 10);
}

#[cfg(any(feature = "cuda", feature = "metal"))]
#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn the_answer_of_a_real_model_on_the_gpu_is_that_on_the_cpu() {
    #[rustfmt::skip]
    let arguments = [
        "generate", "--json", "--prompt", "Why is the sky blue?", "--seed", "1", "--temperature", "0.9",
        "--top-p", "0.95", "--repetition-penalty", "1.1", "--max-tokens", "24",
    ];
    let [on_cpu, on_gpu] = [&["--cpu"][..], &[]].map(|device| {
        let mut out = Vec::new();
        run(&Flags::parse_from([&arguments, device].concat()), &mut out).unwrap();
        serde_json::from_slice::<Value>(&out).unwrap()["choices"][0].take()
    });
    // `generate` falls back to the CPU if there is no GPU or its kernel fails, and the tokens would then
    // match for no good reason. These two lines fail in those cases.
    let device = sampling_ops::test_device();
    sampling_engine::Sampler::new(1).warm_up(&device).unwrap();
    println!("{}", on_gpu["text"]);
    assert_eq!(on_gpu["tokens"], on_cpu["tokens"]);
    assert_eq!(on_gpu["tokens"].as_array().unwrap().len(), 24);
}

fn lines_given(input: &str, arguments: &[&str]) -> Vec<Value> {
    let start = ["generate", "--model", TINY_LLAMA, "--json", "--seed", "1", "--max-tokens", "3"];
    let mut out = Vec::new();
    super::run(
        &Flags::parse_from([&start, arguments].concat()),
        piped(input),
        &Interrupt::default(),
        &mut out,
    )
    .unwrap();
    serde_json::Deserializer::from_slice(&out).into_iter().map(Result::unwrap).collect()
}

#[test]
fn stdin_is_the_prompt_or_the_turns_of_a_chat() {
    let flagged = lines_given("", &["--prompt", "b c"]);
    assert_eq!(lines_given("\u{feff}b c\r\n", &[]), flagged);
    // This model's template reads the first message alone.
    assert_eq!(lines_given("f", &["--system", "b c"]), flagged);
    let turns = lines_given("b c\n\nd e\n", &["--chat"]);
    assert_eq!(turns, [flagged.clone(), flagged].concat());
}

#[test]
fn piped_text_follows_each_prompt_and_a_silent_pipe_is_not_waited_for() {
    let joined = lines_given("", &["--prompt", "b d e", "--prompt", "c d e"]);
    assert_eq!(lines_given("d e\n", &["--prompt", "b", "--prompt", "c"]), joined);

    let (reader, _writer) = io::pipe().unwrap();
    let input = Input { reader: Box::new(io::BufReader::new(reader)), is_terminal: false };
    assert_eq!(input.batches(vec!["b".to_owned()], false).next().unwrap().unwrap(), ["b"]);
}

#[test]
fn a_modelfile_needs_no_dialect_and_gives_the_system_message() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "FROM x\r\nSYSTEM \"\"\"b\r\nc\"\"\"\r\nPARAMETER stop z").unwrap();
    let prompt = |more: &[&str]| {
        let arguments =
            [&["--prompt", "f", "--params", file.path().to_str().unwrap()], more].concat();
        lines_given("", &arguments)[0]["prompt"].take()
    };
    // This model's template reads the first message alone.
    assert_eq!(prompt(&[]), json!([1, 19, 4, 5, 3]));
    assert_eq!(prompt(&["--system", "d"]), json!([1, 19, 6, 3]));
    assert_eq!(prompt(&["--raw"]), json!([8]));
}

#[test]
fn ctrl_c_ends_one_answer_of_a_chat() {
    /// Presses Ctrl-C once, when the third letter has been written.
    struct Presser(Vec<u8>, Interrupt);
    impl Write for Presser {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.extend(bytes);
            if self.0.len() == 3 {
                self.1.ends_program.store(true, std::sync::atomic::Ordering::SeqCst);
            }
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let flags = Flags::parse_from(["", "--model", TINY_LLAMA, "--chat", "--regex", "e{9}"]);
    let mut out = Presser(Vec::new(), Interrupt::default());
    super::run(&flags, piped("b\nc\n"), &out.1.clone(), &mut out).unwrap();
    assert_eq!(out.0, b"eee\neeeeeeeee\n");
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn a_gguf_file_of_a_real_model_answers_by_itself() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("smollm2.gguf");
    let files = runner::files::ModelFiles::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    runner::gguf::writing::write(&files, candle_core::quantized::GgmlDType::Q8_0, &path).unwrap();
    let answer = |more: &[&str]| {
        let start =
            ["", "--json", "--cpu", "--prompt", "In 2024, what was the capital of  France? ☺"];
        let mut out = Vec::new();
        run(&Flags::parse_from([&start, more].concat()), &mut out).unwrap();
        serde_json::from_slice::<Value>(&out).unwrap()
    };
    let floats = answer(&["--max-tokens", "1"]);
    for more in [&[][..], &["--whole-head"]] {
        let line = answer(&[&["--model", path.to_str().unwrap()], more].concat());
        assert_eq!(line["prompt"], floats["prompt"]);
        let choice = &line["choices"][0];
        assert!(choice["text"].as_str().unwrap().contains("Paris"), "{choice}");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn guidance_changes_nothing_if_both_prompts_are_the_same() {
    let tokens = |settings: &str| {
        with_file(
            settings,
            &["--raw", "--prompt", "b c", "--temperature", "0", "--max-tokens", "12"],
        )
    };
    let plain = tokens("{}");
    let guided =
        |ids: &Value| tokens(&json!({"guidance_scale": 4, "negative_prompt_ids": ids}).to_string());
    assert_eq!(guided(&plain["prompt"]), plain);
    assert_ne!(guided(&json!([9, 8, 7])), plain);
}

fn real_choices(arguments: &[&str]) -> Vec<Value> {
    let mut out = Vec::new();
    run(
        &Flags::parse_from([&["generate", "--json", "--cpu", "--seed", "1"], arguments].concat()),
        &mut out,
    )
    .unwrap();
    serde_json::from_value(serde_json::from_slice::<Value>(&out).unwrap()["choices"].take())
        .unwrap()
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn hot_generations_of_a_real_model_are_valid_tool_calls() {
    #[rustfmt::skip]
    let choices = real_choices(&[
        "--prompt", "What is the weather in Oslo?", "--tools", "examples/generate/tools.json", "--tool-choice", "required",
        "--parallel-tool-calls", "false",
        "--temperature", "1.2", "--top-k", "0", "-n", "20",
    ]);
    assert_eq!(choices.len(), 20);
    for choice in &choices {
        assert_eq!(choice["finish_reason"], "stop", "{choice}");
        for call in choice["tool_calls"].as_array().unwrap() {
            let arguments: Value =
                serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
            match call["name"].as_str().unwrap() {
                "get_weather" => assert!(arguments["city"].is_string(), "{call}"),
                name => assert!(
                    name == "set_timer"
                        && (1..=60).contains(&arguments["minutes"].as_u64().unwrap()),
                    "{call}"
                ),
            }
        }
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn hot_generations_of_a_real_model_are_those_of_the_whole_head() {
    let arguments = [
        "--prompt",
        "Tell a story.",
        "--temperature",
        "1",
        "--top-k",
        "0",
        "--top-p",
        "0.95",
        "-n",
        "4",
        "--min-tokens",
        "125",
        "--max-tokens",
        "125",
    ];
    assert_eq!(
        real_choices(&arguments),
        real_choices(&[&arguments[..], &["--whole-head"]].concat())
    );
}
