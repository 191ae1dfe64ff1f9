//! Streamed text, beside real tokenizers' own decoders.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use runner::files::ModelFiles;
use sampling_engine::{Sampler, TokenizerVocabulary};

use crate::params;

#[test]
#[ignore = "downloads five tokenizers"]
fn random_tokens_of_a_real_model_stream_to_its_decoders_text() {
    let mut rng = StdRng::seed_from_u64(1);
    for name in [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "FacebookAI/xlm-roberta-base",
    ] {
        let path = ModelFiles::open(name).unwrap().require("tokenizer.json").unwrap();
        let tokenizer = tokenizers::Tokenizer::from_file(&path).unwrap();
        let size = tokenizer.get_vocab_size(true);
        let sampler = Sampler::builder(size)
            .vocabulary(TokenizerVocabulary::from_file(path).unwrap())
            .build();
        for round in 0..600 {
            // The low ids are the special tokens, the bytes and the punctuation.
            let (range, skips) = ([size as u32, 1200, 12][round % 3], round % 2 == 0);
            let tokens: Vec<u32> = (0..8).map(|_| rng.random_range(0..range)).collect();
            let mut sequence = sampler
                .sequence(&params(&format!("max_tokens: 8\nskip_special_tokens: {skips}")), &[])
                .unwrap();
            let mut streamed = String::new();
            for &token in &tokens {
                let mut row = vec![crate::GONE; size];
                row[token as usize] = 0.0;
                streamed += &sampler
                    .step(&crate::on_host(row), [&mut sequence])
                    .unwrap()
                    .remove(0)
                    .unwrap()
                    .text;
            }
            assert_eq!(streamed, tokenizer.decode(&tokens, skips).unwrap(), "{name}: {tokens:?}");
        }
    }
}
