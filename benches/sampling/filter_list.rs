//! Every filter with common values. The benchmarks time these, and the stand-ins' tests count their launches.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::SamplingParams;
use sampling_engine::filters::kind::Kind;
use sampling_engine::filters::{
    self, Chain, DrawSeed, GreenTokens, PerRow, SynthIdBits, TimestampRules, TokenBias, plain,
};
use sampling_engine::watermark::{GreenList, SynthId};

/// The name of the chain of penalties, temperature, top-k, top-p and min-p.
pub const CHAT: &str = "chat, as a chain";
/// The name of the only filter that a GPU runs as plain ops.
pub const SYNTH_ID: &str = "synth_id, 9 keys";

/// One form of a filter, with all its arguments but the logits.
pub type Form = Box<dyn Fn(&Tensor) -> Result<Tensor, sampling_engine::Error> + Send + Sync>;

/// A filter's name, its kernel and its plain form.
pub struct Listed {
    pub name: &'static str,
    pub fast: Form,
    pub plain: Form,
}

/// Lists the filters for a matrix of logits whose rows all have `history`.
pub fn all(logits: &Tensor, history: &[u32]) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for (name, chain) in [cuts(logits, history)?, others(logits, history)?].concat() {
        let same_chain = chain.clone();
        let fast = Box::new(move |logits: &Tensor| chain.apply(logits));
        listed.push(Listed {
            name,
            fast,
            plain: Box::new(move |logits| same_chain.apply_plain(logits)),
        });
    }

    let seeds = [DrawSeed::new(1, 0)];
    let chosen =
        Tensor::from_vec(vec![history[0]; logits.dim(0)?], logits.dim(0)?, logits.device())?;
    let same_chosen = chosen.clone();
    listed.extend([
        Listed {
            name: "probabilities",
            fast: Box::new(filters::probabilities),
            plain: Box::new(plain::probabilities),
        },
        Listed {
            name: "draw",
            fast: Box::new(move |logits| filters::draw(logits, &seeds)),
            plain: Box::new(move |logits| plain::draw(logits, &seeds)),
        },
        Listed {
            name: "first_ranks 20",
            fast: Box::new(|logits| Ok(filters::first_ranks(logits, 20)?.ids)),
            plain: Box::new(|logits| Ok(plain::first_ranks(logits, 20)?.ids)),
        },
        Listed {
            name: "logprobs",
            fast: Box::new(move |logits| filters::logprobs(logits, &chosen)),
            plain: Box::new(move |logits| plain::logprobs(logits, &same_chosen)),
        },
    ]);
    Ok(listed)
}

fn value<K: Kind>(value: K::Value, logits: &Tensor) -> Result<PerRow<K>> {
    Ok(PerRow::scalar(value, logits.device())?)
}

/// Temperature, the truncations, and the chains that end in truncations.
fn cuts(logits: &Tensor, history: &[u32]) -> Result<Vec<(&'static str, Chain)>> {
    let (rows, width) = logits.dims2()?;
    let counts = filters::token_counts(&vec![history; rows], width, logits.device())?;
    let spared = filters::token_mask(&[[2]], width, logits.device())?;
    let chat = Chain::new()
        .repetition_penalty(&counts, &value(1.1, logits)?)
        .frequency_presence_penalty(&counts, &value(0.1, logits)?, &value(0.1, logits)?)
        .temperature(&value(0.8, logits)?)
        .top_k(&value(40, logits)?)
        .top_p(&value(0.95, logits)?, None)
        .min_p(&value(0.05, logits)?, None);
    let penalties = SamplingParams::builder()
        .repetition_penalty(1.1)
        .frequency_penalty(0.1)
        .presence_penalty(0.1);
    let request = penalties.temperature(0.8).top_k(40).top_p(0.95).min_p(0.05).build()?;
    let mut of_request = Chain::from_params(&[request], width)?;
    of_request.set_histories(&[([], history)])?;

    Ok(vec![
        ("temperature 0.8", Chain::new().temperature(&value(0.8, logits)?)),
        ("greedy", Chain::new().greedy()),
        ("min_p 0.05", Chain::new().min_p(&value(0.05, logits)?, None)),
        ("top_k 40", Chain::new().top_k(&value(40, logits)?)),
        ("top_p 0.95", Chain::new().top_p(&value(0.95, logits)?, None)),
        ("top_a 0.2", Chain::new().top_a(&value(0.2, logits)?, None)),
        ("top_h 0.4", Chain::new().top_h(&value(0.4, logits)?, None)),
        ("top_n_sigma 1", Chain::new().top_n_sigma(&value(1.0, logits)?, None)),
        ("eta_cutoff 0.0009", Chain::new().eta_cutoff(&value(0.0009, logits)?, None)),
        ("epsilon_cutoff 0.0003", Chain::new().epsilon_cutoff(&value(0.0003, logits)?, None)),
        ("typical_p 0.95", Chain::new().typical_p(&value(0.95, logits)?, None)),
        ("tail_free 0.95", Chain::new().tail_free(&value(0.95, logits)?, None)),
        ("survivor_tail_free 0.95", Chain::new().survivor_tail_free(&value(0.95, logits)?, None)),
        ("xtc 0.1", Chain::new().xtc(&value(0.1, logits)?, None)),
        ("xtc_sparing 0.1", Chain::new().xtc_sparing(&value(0.1, logits)?, None, &spared)),
        ("mirostat_v1 10", Chain::new().mirostat_v1(&value(10.0, logits)?)),
        ("mirostat_v2 10", Chain::new().mirostat_v2(&value(10.0, logits)?)),
        (CHAT, chat),
        ("chat, from its request", of_request),
    ])
}

/// The filters that are no truncation.
fn others(logits: &Tensor, history: &[u32]) -> Result<Vec<(&'static str, Chain)>> {
    let device = logits.device();
    let (rows, width) = logits.dims2()?;
    let histories = vec![history; rows];
    let mask = filters::token_mask(&histories, width, device)?;
    let counts = filters::token_counts(&histories, width, device)?;
    // The history ends as it starts, so that there is a repeat.
    let lengths =
        filters::repeat_lengths(&[[history, &history[..4]].concat()], &[], width, device)?;
    let ids = Tensor::new(history, device)?;
    let bias = TokenBias::new(&[[(1, 2.0), (2, f32::NEG_INFINITY)]], width, device)?;
    let green = GreenTokens::new(&GreenList::new(7), &[history], width, device)?;
    let bits = SynthIdBits::new(&SynthId::new(3, 1..10), &[history], width, device)?;
    let last_text = width as u32 * 9 / 10;
    let whisper =
        SamplingParams::builder().return_timestamps(true).no_timestamps_token_id(last_text + 1);
    let rules = TimestampRules::new(
        &whisper.stop_token_ids([last_text]).build()?,
        &[[last_text + 2, 0]],
        device,
    )?;
    let unconditional = (logits * 0.5)?;

    let frequency_presence = Chain::new().frequency_presence_penalty(
        &counts,
        &value(0.1, logits)?,
        &value(0.1, logits)?,
    );
    let dry =
        Chain::new().dry(&lengths, &value(0.8, logits)?, &value(1.75, logits)?, &value(2, logits)?);
    let dynamic = Chain::new().dynamic_temperature(
        &value(0.5, logits)?,
        &value(1.5, logits)?,
        &value(1.0, logits)?,
    );
    Ok(vec![
        ("allow_tokens", Chain::new().allow_tokens(&mask)),
        ("ban_tokens", Chain::new().ban_tokens(&mask)),
        ("logit_bias", Chain::new().logit_bias(&bias)),
        ("repetition_penalty", Chain::new().repetition_penalty(&counts, &value(1.1, logits)?)),
        (
            "repetition_penalty_from_ids",
            Chain::new().repetition_penalty_from_ids(&ids, &value(1.1, logits)?),
        ),
        ("frequency_presence_penalty", frequency_presence),
        (
            "encoder_repetition_penalty",
            Chain::new().encoder_repetition_penalty(&counts, &value(1.1, logits)?),
        ),
        ("dry", dry),
        ("length_decay", Chain::new().length_decay(&mask, &value(1.5, logits)?)),
        ("timestamp_rules", Chain::new().timestamp_rules(&rules)),
        ("green_list", Chain::new().green_list(&green)),
        (SYNTH_ID, Chain::new().synth_id(&bits)),
        ("guidance 1.5", Chain::new().guidance(&unconditional, &value(1.5, logits)?)),
        ("remove_invalid_values", Chain::new().remove_invalid_values()),
        ("resolve_infinities", Chain::new().resolve_infinities()),
        ("dynamic_temperature 0.5 to 1.5", dynamic),
        ("smoothing 0.3", Chain::new().smoothing(&value(0.3, logits)?, &value(1.5, logits)?)),
        ("adaptive_p 0.5", Chain::new().adaptive_p(&value(0.5, logits)?)),
    ])
}
