//! One filter of a chain with its arguments, and its two forms: ops for a kernel, and its definition.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use sampling_params::plan::Rule;
use sampling_params::range::{GREEDY_BELOW, HIGHEST_XTC_THRESHOLD};

use crate::Error;
use crate::plain::guidance::check_unconditional;
use crate::plain::kind::{Kind, MinKeep};
use crate::plain::penalties::check_ids;
use crate::plain::per_row::Values;
use crate::plain::rows::check_table;
use crate::plain::{self, GreenTokens, PerRow, SynthIdBits, TimestampRules, TokenBias};
use crate::program::filter::{FilterCall, FilterOp, TableRule};
use crate::program::op::{Cut, Op, Precision};
use crate::program::stages::cut_of;
use crate::program::{Choice, Effect};

/// A filter and its arguments.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) filter: Filter,
    /// The filter's [`PerRow`] arguments but `min_keep`, in the order of its signature.
    values: Vec<Values>,
    min_keep: Option<Values>,
}

/// Which filter a link is, with those of its arguments that are no [`PerRow`].
#[derive(Clone)]
pub(super) enum Filter {
    Guidance(Tensor),
    RemoveInvalidValues,
    ResolveInfinities,
    ByTable(TableFilter, Tensor),
    LogitBias(TokenBias),
    GreenList(GreenTokens),
    RepetitionFromIds(Tensor),
    /// Whisper's rules, with the two effects that they have after each output.
    Timestamps(TimestampRules, Arc<[[Effect; 2]]>),
    Temperature,
    DynamicTemperature,
    Smoothing,
    AdaptiveP,
    Greedy,
    TopK,
    Cut(Rule),
    SurvivorTailFree,
    Xtc {
        spared: Option<Tensor>,
    },
    Mirostat {
        version: u8,
    },
    SynthId(SynthIdBits),
}

/// A filter whose table is a plain tensor of the caller's.
#[derive(Clone, Copy)]
pub(super) enum TableFilter {
    Allow,
    Ban,
    Repetition,
    Counts,
    Source,
    Dry,
    LengthDecay,
}

impl Filter {
    pub(super) fn timestamps(rules: &TimestampRules) -> Self {
        let (allowed, first_timestamp) = rules.on_host();
        let effects = allowed.iter().map(|ranges| {
            [Effect::KeepRanges(ranges.clone()), Effect::PreferFrom(first_timestamp)]
        });
        Self::Timestamps(rules.clone(), effects.collect())
    }
}

impl TableFilter {
    /// Returns the name of the filter's table in errors, and the dtype that the table must have.
    fn table(self) -> (&'static str, DType) {
        match self {
            Self::Allow | Self::Ban => ("mask", DType::U8),
            Self::Repetition | Self::Counts | Self::Source => ("counts", DType::U32),
            Self::Dry => ("lengths", DType::U32),
            Self::LengthDecay => ("stop_mask", DType::U8),
        }
    }

    /// Returns the filter's rule for a row with these values.
    fn rule(self, [first, second, third]: [f32; 3]) -> TableRule {
        match self {
            Self::Allow => TableRule::Allow,
            Self::Ban => TableRule::Ban,
            Self::Repetition => TableRule::Repetition(first),
            Self::Counts => TableRule::Counts { frequency: first, presence: second },
            Self::Source => TableRule::Favour(first.max(f32::MIN_POSITIVE)),
            Self::Dry => TableRule::Repeats { multiplier: first, base: second, allowed: third },
            Self::LengthDecay => TableRule::Grow(first),
        }
    }
}

impl Link {
    pub(super) fn new(filter: Filter) -> Self {
        Self { filter, values: Vec::new(), min_keep: None }
    }

    /// Adds the filter's next argument.
    pub(super) fn with<K: Kind>(mut self, argument: &PerRow<K>) -> Self {
        self.values.push(argument.values.clone());
        self
    }

    pub(super) fn at_least(mut self, min_keep: Option<&PerRow<MinKeep>>) -> Self {
        self.min_keep = min_keep.map(|min_keep| min_keep.values.clone());
        self
    }

    /// Returns each of the link's [`PerRow`] arguments.
    pub(super) fn arguments_mut(&mut self) -> impl Iterator<Item = &mut Values> {
        self.values.iter_mut().chain(&mut self.min_keep)
    }

    /// Whether lowering the link can add a table to a call.
    pub(super) fn has_table(&self) -> bool {
        matches!(
            self.filter,
            Filter::Guidance(_)
                | Filter::ByTable(..)
                | Filter::LogitBias(_)
                | Filter::GreenList(_)
                | Filter::RepetitionFromIds(_)
                | Filter::Xtc { spared: Some(_) }
                | Filter::SynthId(_)
        )
    }

    /// Returns one row's values, in the order of the filter's signature, with 0 after the last.
    fn values_of(&self, row: usize) -> [f32; 3] {
        std::array::from_fn(|at| self.values.get(at).map_or(0.0, |values| values.of_row(row)))
    }

    fn min_keep_of(&self, row: usize) -> usize {
        self.min_keep.as_ref().map_or(1, |values| values.of_row(row) as usize)
    }

    /// Checks the arguments against the call's logits, and appends the filter to each row's program.
    pub(super) fn lower<'a>(&'a self, call: &mut FilterCall<'a>) -> Result<(), Error> {
        let logits = &call.logits.clone();
        for values in self.values.iter().chain(&self.min_keep) {
            values.check(logits)?;
        }
        let value = |row: usize| self.values_of(row)[0];
        match &self.filter {
            Filter::Guidance(unconditional) => {
                check_unconditional(unconditional, logits)?;
                let table = call.add_table(unconditional)?;
                call.push(|row| {
                    let op =
                        FilterOp::Guide { unconditional: table.of_row(row), scale: value(row) };
                    (value(row) != 1.0).then_some(op)
                });
            }
            Filter::ByTable(filter, table) => {
                let rule = |row| filter.rule(self.values_of(row));
                edit_by_table(call, table, filter.table(), rule)?;
            }
            Filter::LogitBias(TokenBias(biases)) => {
                edit_by_table(call, biases, ("logit_bias", DType::F32), |_| TableRule::Bias)?;
            }
            Filter::GreenList(green) => {
                let biases = green.biases_for(logits)?;
                edit_by_table(call, &biases, ("green", DType::F32), |_| TableRule::Bias)?;
            }
            Filter::RepetitionFromIds(ids) => {
                check_ids(ids, logits)?;
                let length = ids.dim(candle_core::D::Minus1)?;
                if length > 0 {
                    let ids = call.add_table(ids)?;
                    call.push(|row| {
                        Some(FilterOp::PenalizeIds {
                            ids: ids.of_row(row),
                            length,
                            penalty: value(row),
                        })
                    });
                }
            }
            Filter::Timestamps(rules, effects) => {
                rules.check(logits)?;
                for (program, effects) in call.programs.iter_mut().zip(effects.iter().cycle()) {
                    program
                        .extend(effects.iter().map(|effect| FilterOp::Shared(Op::Effect(effect))));
                }
            }
            Filter::Xtc { spared: Some(spared) } => {
                check_table("spared", spared, DType::U8, logits)?;
                let spared = call.add_table(spared)?;
                call.push(|row| {
                    (value(row) <= HIGHEST_XTC_THRESHOLD).then(|| FilterOp::RemoveLeaders {
                        probability: value(row),
                        min_keep: self.min_keep_of(row),
                        spared: spared.of_row(row),
                    })
                });
            }
            Filter::SynthId(bits) => lower_tournament(call, bits)?,
            _ => call.push(|row| self.op_of(row).map(FilterOp::Shared)),
        }
        Ok(())
    }

    /// Returns one row's primitive, for a filter that has no table. It is `None` if the row's value turns
    /// the filter off.
    fn op_of(&self, row: usize) -> Option<Op<'static>> {
        let [value, second, third] = self.values_of(row);
        let min_keep = self.min_keep_of(row);
        match self.filter {
            Filter::RemoveInvalidValues => Some(Op::Repair),
            Filter::ResolveInfinities => Some(Op::ResolveInfinities { needs_token: false }),
            Filter::Temperature if value < GREEDY_BELOW => Some(Op::Keep(Cut::Count, 1)),
            Filter::Temperature => (value != 1.0).then_some(Op::Divide(value)),
            Filter::DynamicTemperature => (second > 0.0).then_some(Op::DivideByEntropy {
                min: value,
                max: second,
                exponent: third,
            }),
            Filter::Smoothing => {
                (value > 0.0).then_some(Op::Cubic { factor: value, curve: second })
            }
            Filter::AdaptiveP => Choice::Adaptive(value).op(),
            Filter::Greedy => Some(Op::Keep(Cut::Count, 1)),
            Filter::TopK => (value > 0.0).then_some(Op::Keep(Cut::Count, value as usize)),
            Filter::Cut(rule) => {
                (!rule.is_off(value)).then(|| Op::Keep(cut_of(rule, value), min_keep))
            }
            Filter::SurvivorTailFree => (!Rule::Tfs.is_off(value))
                .then_some(Op::Keep(Cut::SurvivorCurvature(value), min_keep)),
            Filter::Xtc { spared: None } => (value <= HIGHEST_XTC_THRESHOLD)
                .then_some(Op::RemoveLeaders { spared: &[], probability: value, min_keep }),
            Filter::Mirostat { version } => {
                Choice::Mirostat { version, mu: value, renormalize: false }.op()
            }
            _ => unreachable!("`lower` has an arm for each filter with a table"),
        }
    }

    /// Returns argument number `at`, with the type that the filter's signature gives it.
    fn argument<K: Kind>(&self, at: usize) -> PerRow<K> {
        self.values[at].clone().into_kind()
    }

    /// Runs the filter's definition.
    pub(super) fn apply_plain(&self, logits: &Tensor) -> Result<Tensor, Error> {
        let min_keep = self.min_keep.clone().map(Values::into_kind);
        let min_keep = min_keep.as_ref();
        match &self.filter {
            Filter::Guidance(unconditional) => {
                plain::guidance(logits, unconditional, &self.argument(0))
            }
            Filter::RemoveInvalidValues => plain::remove_invalid_values(logits),
            Filter::ResolveInfinities => plain::resolve_infinities(logits),
            Filter::ByTable(filter, table) => self.apply_plain_by_table(logits, *filter, table),
            Filter::LogitBias(bias) => plain::logit_bias(logits, bias),
            Filter::GreenList(green) => plain::green_list(logits, green),
            Filter::RepetitionFromIds(ids) => {
                plain::repetition_penalty_from_ids(logits, ids, &self.argument(0))
            }
            Filter::Timestamps(rules, _) => plain::timestamp_rules(logits, rules),
            Filter::Temperature => plain::temperature(logits, &self.argument(0)),
            Filter::DynamicTemperature => plain::dynamic_temperature(
                logits,
                &self.argument(0),
                &self.argument(1),
                &self.argument(2),
            ),
            Filter::Smoothing => plain::smoothing(logits, &self.argument(0), &self.argument(1)),
            Filter::AdaptiveP => plain::adaptive_p(logits, &self.argument(0)),
            Filter::Greedy => plain::greedy(logits),
            Filter::TopK => plain::top_k(logits, &self.argument(0)),
            Filter::Cut(rule) => plain::cut(*rule, logits, &self.values[0].on_host, min_keep),
            Filter::SurvivorTailFree => {
                plain::survivor_tail_free(logits, &self.argument(0), min_keep)
            }
            Filter::Xtc { spared: None } => plain::xtc(logits, &self.argument(0), min_keep),
            Filter::Xtc { spared: Some(spared) } => {
                plain::xtc_sparing(logits, &self.argument(0), min_keep, spared)
            }
            Filter::Mirostat { version: 1 } => plain::mirostat_v1(logits, &self.argument(0)),
            Filter::Mirostat { .. } => plain::mirostat_v2(logits, &self.argument(0)),
            Filter::SynthId(bits) => plain::synth_id(logits, bits),
        }
    }

    fn apply_plain_by_table(
        &self,
        logits: &Tensor,
        filter: TableFilter,
        table: &Tensor,
    ) -> Result<Tensor, Error> {
        match filter {
            TableFilter::Allow => plain::allow_tokens(logits, table),
            TableFilter::Ban => plain::ban_tokens(logits, table),
            TableFilter::Repetition => plain::repetition_penalty(logits, table, &self.argument(0)),
            TableFilter::Counts => plain::frequency_presence_penalty(
                logits,
                table,
                &self.argument(0),
                &self.argument(1),
            ),
            TableFilter::Source => {
                plain::encoder_repetition_penalty(logits, table, &self.argument(0))
            }
            TableFilter::Dry => {
                plain::dry(logits, table, &self.argument(0), &self.argument(1), &self.argument(2))
            }
            TableFilter::LengthDecay => plain::length_decay(logits, table, &self.argument(0)),
        }
    }
}

/// Checks that `table`, which errors call `name`, has `dtype` and fits the call's logits. Then appends an
/// edit by it to each row's program.
fn edit_by_table(
    call: &mut FilterCall<'_>,
    table: &Tensor,
    (name, dtype): (&'static str, DType),
    rule_of_row: impl Fn(usize) -> TableRule,
) -> Result<(), Error> {
    check_table(name, table, dtype, &call.logits)?;
    let table = call.add_table(table)?;
    call.push(|row| Some(FilterOp::EditByTable(table.of_row(row), rule_of_row(row))));
    Ok(())
}

/// Appends a log-softmax and then each of SynthID's rounds, to the programs of the rows that are marked.
fn lower_tournament(call: &mut FilterCall<'_>, bits: &SynthIdBits) -> Result<(), Error> {
    bits.check(&call.logits)?;
    for op in
        [Op::ResolveInfinities { needs_token: false }, Op::Measure(Precision::Exact), Op::Normalize]
    {
        call.push(|row| bits.marks(row).then_some(FilterOp::Shared(op)));
    }
    for round in &bits.rounds {
        let round = call.add_table(round)?;
        call.push(|row| bits.marks(row).then(|| FilterOp::PlayRound(round.of_row(row))));
    }
    Ok(())
}
