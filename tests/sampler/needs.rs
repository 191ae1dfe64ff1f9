//! The manual's table of what each setting needs, the declarations in the code, and what the sampler does, all agree.

use candle_core::Tensor;
use sampling_engine::needs::{Need, SETTINGS, Setting};
use sampling_engine::sharded::{Collective, ShardedSampler};
use sampling_engine::speculation::{Acceptance, Draft};
use sampling_engine::{
    Batch, Error, Group, GroupStep, Place, RowError, Sampler, SamplerBuilder, SamplingPath,
};
use sampling_ops::backend::{Primitive, kernel_supports, shards_support};

use crate::sharded::threads::on_ranks;
use crate::{FUSED, has_gpu_kernel, params, tensor, toy};

const WIDTH: usize = 40;
const BEAMS: &str = "beam search";
const CALLERS_CODE: &str = "a processor or stage of the caller's";
const BATCH_PROCESSOR: &str = "a batch processor";

/// Parameters that turn on this setting and no other.
fn example_of(setting: &Setting) -> &'static str {
    match setting.name {
        "a repetition, frequency or presence penalty" => "presence_penalty: 1",
        "DRY" => "dry_multiplier: 1",
        "no_repeat_ngram_size" => "no_repeat_ngram_size: 2",
        "encoder_no_repeat_ngram_size" => "encoder_no_repeat_ngram_size: 2",
        "a bad word or a sequence_bias of several tokens" => "sequence_bias: [[[1, 2], 1.5]]",
        "banned_strings" => "banned_strings: [zz]",
        "guidance_scale" => "guidance_scale: 2",
        "remove_invalid_values" => "remove_invalid_values: true",
        "return_timestamps" => {
            "return_timestamps: true\nno_timestamps_token_id: 30\nstop_token_ids: [29]\nignore_eos: true"
        }
        "a green-list watermark (watermarking_config)" => "watermarking_config: {hashing_key: 5}",
        "a SynthID watermark (watermarking_config)" => {
            "watermarking_config: {ngram_len: 2, keys: [5]}"
        }
        "watermark_config" => "watermark_config: {key: 5, context_width: 1}",
        "mirostat or adaptive-p" => "mirostat: 2",
        "an xtc_probability below 1" => "xtc_probability: 0.5",
        "return_entropy" => "return_entropy: true",
        "return_sampling_mask" => "return_sampling_mask: true",
        BEAMS => "beam_width: 2",
        "a grammar or constraint" => "regex: '[abc ]*'",
        "thinking_budget, or repetition_detection with thinking" => {
            "reasoning_end_token_ids: [39]\nthinking_budget: 9"
        }
        "answer_settings" => "reasoning_end_token_ids: [39]\nanswer_settings: {temperature: 0.5}",
        CALLERS_CODE | BATCH_PROCESSOR => "",
        other => panic!("{other} has no example"),
    }
}

fn builder_for(setting: &Setting) -> SamplerBuilder {
    let builder = toy::sampler(WIDTH);
    if setting.name == BATCH_PROCESSOR {
        return builder.batch_processor(|logits, _| Ok(logits.clone()));
    }
    builder
}

/// With top-k first, nothing but the setting can have a row gathered.
fn group_with(setting: &Setting, sampler: &Sampler) -> Group {
    let settings = params(&format!("seed: 1\ntop_k: 5\n{}", example_of(setting)));
    let mut group = sampler.group(&settings, &[1, 2]).unwrap();
    if setting.name == CALLERS_CODE {
        group.running_mut().next().unwrap().add_stage(Place::Last, |_| Ok(()));
    }
    group
}

type StepResult = Result<Vec<Result<GroupStep, RowError>>, Error>;

/// Takes two steps, as the keyed draw starts only at the second.
fn two_steps(
    mut group: Group,
    mut step: impl FnMut(&Tensor, &Batch, &mut Group) -> StepResult,
) -> Result<(), RowError> {
    for _ in 0..2 {
        let mut batch = Batch::new();
        for sequence in group.running() {
            batch.push(sequence, sequence.position() - 1..sequence.position()).unwrap();
            if let Some(end) = sequence.unconditional_position() {
                batch.push_unconditional(sequence, end - 1..end).unwrap();
            }
        }
        step(&logits_for(&batch), &batch, &mut group).unwrap().remove(0)?;
    }
    Ok(())
}

fn logits_for(batch: &Batch) -> Tensor {
    tensor(Vec::from_iter((0..batch.tokens() as u32).map(|row| toy::logits(&[row], WIDTH))))
}

fn run(setting: &Setting, sampler: &Sampler) -> Result<(), RowError> {
    two_steps(group_with(setting, sampler), |logits, batch, group| {
        sampler.step_groups(logits, batch, [group], &[])
    })
}

fn is_supported(setting: &Setting, supports: fn(Primitive) -> bool) -> bool {
    setting
        .needs
        .iter()
        .all(|&need| !matches!(need, Need::Primitive(primitive) if !supports(primitive)))
}

fn stays_on_shards(setting: &Setting) -> bool {
    is_supported(setting, shards_support) && !setting.has(Need::WholeRow)
}

#[test]
fn the_manuals_table_is_what_the_settings_declare() {
    let yes_or_no = |is_so: bool| if is_so { "yes" } else { "no" };
    let line_of = |setting: &&Setting| {
        let drafts = if setting.has(Need::Rewinds) {
            "none"
        } else if setting.has(Need::OwnDraw) {
            "Match only"
        } else if setting.has(Need::Coins) {
            "not Block"
        } else if setting.has(Need::EachStep) {
            "a step for each position"
        } else {
            "any"
        };
        let runs_ahead = yes_or_no(!setting.has(Need::LastToken));
        let on_gpu = yes_or_no(is_supported(setting, kernel_supports));
        let on_shards = yes_or_no(stays_on_shards(setting));
        format!("| {} | {runs_ahead} | {on_gpu} | {on_shards} | {drafts} |", setting.name)
    };
    let manual = std::fs::read_to_string("docs/needs.md").unwrap().replace('`', "");
    let table: Vec<&str> = manual.lines().filter(|line| line.starts_with('|')).skip(2).collect();
    assert_eq!(table, Vec::from_iter(SETTINGS.iter().map(line_of)));
}

#[test]
fn a_setting_runs_ahead_unless_it_needs_the_last_token() {
    for setting in SETTINGS {
        let sampler = builder_for(setting).build();
        let obstacle =
            match sampler.check_ahead(group_with(setting, &sampler).running().next().unwrap()) {
                Ok(()) => None,
                Err(RowError::NeedsLastToken { setting, .. }) => Some(setting),
                Err(other) => panic!("{other}"),
            };
        assert_eq!(obstacle, setting.has(Need::LastToken).then_some(setting.name));
    }
}

#[test]
fn the_tensor_path_gives_the_cpu_kernel_only_a_callers_stage() {
    for setting in SETTINGS {
        let sampler = builder_for(setting).path(SamplingPath::Tensor).build();
        run(setting, &sampler).unwrap();
        assert_eq!(sampler.row_counts().cpu > 0, setting.name == CALLERS_CODE, "{}", setting.name);
    }
}

#[test]
fn under_a_strict_sampler_only_a_callers_stage_leaves_the_gpu_kernel() {
    for setting in SETTINGS {
        let is_callers = setting.name == CALLERS_CODE;
        assert_eq!(is_supported(setting, kernel_supports), !is_callers, "{}", setting.name);
        let strict = builder_for(setting).path(FUSED).strict_gpu(true).build();
        run(setting, &strict).unwrap();
        let submitted = two_steps(group_with(setting, &strict), |logits, batch, group| {
            strict.submit_groups(logits, batch, [&*group], &[])?.wait([group])
        });
        submitted.unwrap();
        assert_eq!(
            strict.row_counts().cpu > 0,
            is_callers || !has_gpu_kernel(),
            "{}",
            setting.name
        );
    }
}

#[test]
fn a_row_is_gathered_as_declared() {
    for setting in SETTINGS {
        on_ranks(2, |rank| {
            let start = rank.rank() * WIDTH / 2;
            let sampler = builder_for(setting).build();
            let group = group_with(setting, &sampler);
            let mut sharded = ShardedSampler::new(sampler, rank, start..start + WIDTH / 2).unwrap();
            let stepped = two_steps(group, |logits, batch, group| {
                sharded.step_groups(&logits.narrow(1, start, WIDTH / 2)?, batch, [group], &[])
            });
            stepped.unwrap();
            assert_eq!(
                sharded.traffic().gathered_rows == 0,
                stays_on_shards(setting),
                "{}",
                setting.name
            );
        });
    }
}

#[test]
fn a_draft_is_refused_as_declared() {
    for setting in SETTINGS.iter().filter(|setting| setting.name != BEAMS) {
        let sampler = builder_for(setting).build();
        for acceptance in [Acceptance::Match, Acceptance::Rejection, Acceptance::Block] {
            let mut sequence = group_with(setting, &sampler).running().next().unwrap().clone();
            let draft = Draft::new([0]).acceptance(acceptance);
            let mut batch = Batch::new();
            batch.push_draft(&sequence, 1..2, &draft).unwrap();
            if sequence.unconditional_position().is_some() {
                batch.push_unconditional(&sequence, 0..1).unwrap();
            }
            let verdict = sampler.verify(&logits_for(&batch), &batch, [&mut sequence], &[draft]);

            let is_refused = setting.has(Need::Rewinds)
                || (setting.has(Need::OwnDraw) && acceptance != Acceptance::Match)
                || (setting.has(Need::Coins) && acceptance == Acceptance::Block);
            match verdict.unwrap().rows.remove(0) {
                Ok(_) => assert!(!is_refused, "{} with {acceptance:?}", setting.name),
                Err(error) => {
                    assert!(is_refused && error.to_string().contains(setting.name), "{error}")
                }
            }
        }
    }
}
