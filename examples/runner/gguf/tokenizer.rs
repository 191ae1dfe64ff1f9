//! The tokenizer in a GGUF file, as a `tokenizer.json` that splits text as llama.cpp does.
//!
//! candle has such a reader too. It takes no SentencePiece vocabulary, puts a space before the text of SmolLM2 and Llama 3,
//! and makes tokens such as `<think>` special, which would take them out of the answers.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{Gguf, integer_of};

/// The types of token that are matched whole before the text is split. The first two have no text in an answer.
const UNKNOWN: u64 = 2;
pub(super) const CONTROL: u64 = 3;
pub(super) const USER_DEFINED: u64 = 4;
/// The type of the tokens that pad a vocabulary to the size of its LM head.
const UNUSED: u64 = 5;

/// The tokens that end an answer in any model that has them. A file often names only one of its own.
const END_TOKENS: [&str; 6] =
    ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"];

/// The sign that stands for a space in a SentencePiece vocabulary.
const SPACE: &str = "▁";

impl Gguf {
    fn tokens(&self) -> Option<Vec<&str>> {
        self.texts("tokenizer.ggml.tokens")
    }

    fn texts(&self, key: &str) -> Option<Vec<&str>> {
        self.list(key, |text| text.to_string().ok().map(String::as_str))
    }

    /// The id and the text of the token with a role such as `bos`.
    pub fn named_token(&self, role: &str) -> Option<(u64, &str)> {
        let id = self.integer(&format!("tokenizer.ggml.{role}_token_id"))?;
        let tokens = self.value("tokenizer.ggml.tokens")?.to_vec().ok()?;
        Some((id, tokens.get(id as usize)?.to_string().ok()?))
    }

    /// The ids of the tokens that end an answer.
    pub fn stop_tokens(&self) -> Vec<u64> {
        let named = ["eos", "eot", "eom"]
            .map(|role| self.integer(&format!("tokenizer.ggml.{role}_token_id")));
        let usual = (0..)
            .zip(self.tokens().unwrap_or_default())
            .filter(|(_, text)| END_TOKENS.contains(text));
        let mut ids: Vec<u64> =
            named.into_iter().flatten().chain(usual.map(|(id, _)| id)).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The file's tokenizer, as the contents of a `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<Value> {
        let mut tokens = self.tokens().context("it has no tokenizer")?;
        let types = self.list("tokenizer.ggml.token_type", integer_of).unwrap_or_default();
        // The sampler never draws an id that is past the tokenizer's last one.
        if let Some(last) = types.iter().rposition(|&kind| kind != UNUSED) {
            tokens.truncate(last + 1);
        }
        let (mut tokenizer, adds_bos) = match self.text("tokenizer.ggml.model").unwrap_or_default()
        {
            "gpt2" => self.byte_level_tokenizer()?,
            "llama" => (self.sentencepiece_tokenizer(&tokens)?, true),
            kind => bail!("its tokenizer is of the kind {kind:?}, and not \"gpt2\" or \"llama\""),
        };
        let vocabulary: Map<String, Value> =
            tokens.iter().zip(0u32..).map(|(&text, id)| (text.to_owned(), id.into())).collect();
        ensure!(vocabulary.len() == tokens.len(), "its tokenizer has a token twice");
        tokenizer["model"]["vocab"] = vocabulary.into();

        let added = (0u32..)
            .zip(&tokens)
            .zip(types)
            .filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let added = added.map(|((id, text), kind)| {
            json!({
                "id": id, "content": text, "special": kind != USER_DEFINED,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            })
        });
        tokenizer["added_tokens"] = added.collect();

        if self.flag("tokenizer.ggml.add_bos_token").unwrap_or(adds_bos)
            && let Some((id, text)) = self.named_token("bos")
        {
            let bos = json!({"SpecialToken": {"id": text, "type_id": 0}});
            let [first, second] =
                ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
            tokenizer["post_processor"] = json!({
                "type": "TemplateProcessing",
                "single": [bos, first],
                "pair": [bos, first, bos, second],
                "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
            });
        }
        Ok(tokenizer)
    }

    /// Returns a byte-level BPE without its vocabulary, and whether its family starts a text with a token.
    ///
    /// The file gives only the name of the rule that splits a text into words.
    fn byte_level_tokenizer(&self) -> Result<(Value, bool)> {
        let bytes = |splits_as_gpt2: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_as_gpt2});
        let words_with_digits = |most_digits: usize| {
            let pattern = format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{most_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            );
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let rule = self.text("tokenizer.ggml.pre").unwrap_or("default");
        let is_llama3 = ["llama3", "llama-v3", "llama-bpe"].contains(&rule);
        let steps = match rule {
            "gpt-2" => vec![bytes(true)],
            "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            "qwen2" | "deepseek-r1-qwen" => vec![words_with_digits(1), bytes(false)],
            _ if is_llama3 || rule == "smaug-bpe" => vec![words_with_digits(3), bytes(false)],
            _ => bail!(
                "its tokenizer splits text by the rule {rule:?}, which this program does not know"
            ),
        };
        let merges = self.texts("tokenizer.ggml.merges").context("its tokenizer has no merges")?;
        let tokenizer = json!({
            "model": {"type": "BPE", "merges": merges, "ignore_merges": is_llama3},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes(true),
        });
        Ok((tokenizer, is_llama3))
    }

    /// Returns a SentencePiece BPE without its vocabulary.
    fn sentencepiece_tokenizer(&self, tokens: &[&str]) -> Result<Value> {
        let scores = self.list("tokenizer.ggml.scores", |score| score.to_f32().ok());
        let scores = scores
            .filter(|scores| scores.len() >= tokens.len())
            .context("its tokenizer lacks scores")?;
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.flag("tokenizer.ggml.add_space_prefix").unwrap_or(true) {
            normalizers.push(json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.named_token("unknown").map(|(_, text)| text);
        Ok(json!({
            "model": {"type": "BPE", "merges": merges_by_score(tokens, &scores), "byte_fallback": true, "unk_token": unknown},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }))
    }
}

/// SentencePiece joins whichever two neighbours make the token with the highest score. As a list of merges, that is each
/// way to cut a token into two others, from the highest score down.
fn merges_by_score<'a>(tokens: &[&'a str], scores: &[f32]) -> Vec<(&'a str, &'a str)> {
    let mut by_score: Vec<(&str, f32)> =
        tokens.iter().copied().zip(scores.iter().copied()).collect();
    by_score.sort_by(|(_, first), (_, second)| second.total_cmp(first));
    let known: HashSet<&str> = tokens.iter().copied().collect();
    let cuts = |&(token, _): &(&'a str, f32)| {
        token.char_indices().skip(1).map(move |(at, _)| token.split_at(at))
    };
    by_score
        .iter()
        .flat_map(cuts)
        .filter(|(left, right)| known.contains(left) && known.contains(right))
        .collect()
}
