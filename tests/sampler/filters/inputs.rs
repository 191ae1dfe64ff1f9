//! Random logits and random filters, each made from a seed.

use candle_core::{DType, Device, Tensor, WithDType};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::filters::{
    Chain, GreenTokens, PerRow, SynthIdBits, TimestampRules, TokenBias, kind::Kind,
};
use sampling_engine::watermark::{GreenList, SynthId};
use sampling_ops::test_device;

use crate::{GONE, params};

/// The filters that can come anywhere in a chain.
#[rustfmt::skip]
pub const ANYWHERE: [&str; 33] = [
    "greedy", "top_k", "top_p", "min_p", "top_a", "top_h", "top_n_sigma", "eta_cutoff", "epsilon_cutoff",
    "typical_p", "tail_free", "survivor_tail_free", "xtc", "xtc_sparing", "mirostat_v1", "mirostat_v2",
    "allow_tokens", "ban_tokens", "logit_bias", "repetition_penalty", "repetition_penalty_from_ids",
    "frequency_presence_penalty", "encoder_repetition_penalty", "dry", "length_decay", "timestamp_rules",
    "green_list", "temperature", "dynamic_temperature", "smoothing", "adaptive_p", "synth_id", "resolve_infinities",
];
/// The filters that can only start a chain, in their order.
pub const AT_START: [&str; 2] = ["guidance", "remove_invalid_values"];

/// A source of logits and filters for batches of one shape.
pub struct Inputs {
    rng: StdRng,
    rows: usize,
    width: usize,
    /// The factor on each value that decides where a cut falls. Moving it a little off 1 shows a near-tie.
    nudge: f32,
}

impl Inputs {
    pub fn new(seed: u64, (rows, width): (usize, usize), nudge: f32) -> Self {
        Self { rng: StdRng::seed_from_u64(seed), rows, width, nudge }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    /// An argument has one row for all rows, or one for each.
    fn argument_rows(&mut self) -> usize {
        self.pick(&[1, self.rows])
    }

    /// Logits of any shape of distribution, many with NaN, +∞ or no survivor, in any layout.
    pub fn logits(&mut self, dtype: DType) -> Tensor {
        let values: Vec<f32> = (0..self.rows).flat_map(|_| self.row()).collect();
        let matrix = Tensor::from_vec(values, (self.rows, self.width), &Device::Cpu).unwrap();
        self.in_any_layout(&matrix.to_dtype(dtype).unwrap())
    }

    fn row(&mut self) -> Vec<f32> {
        let shape = self.rng.random_range(0..12);
        let centre = self.pick(&[0.0, 0.0, 20.0, -40.0]);
        let rng = &mut self.rng;
        let mut logit = || {
            let bell = (0..4).map(|_| rng.random_range(-2.5..2.5)).sum::<f32>();
            match shape {
                0 => GONE,
                1 => 0.0,
                2 => (bell / 3.0).round(),
                3 if rng.random_bool(0.9) => GONE,
                3..7 => bell,
                _ => bell - 3.0 * rng.random_range(1e-9..1f32).ln(),
            }
        };
        let mut row: Vec<f32> = (0..self.width).map(|_| logit() + centre).collect();
        for special in [f32::NAN, f32::INFINITY, GONE] {
            for _ in 0..self.pick(&[0, 0, 0, 0, 0, 1, 3]) {
                row[self.rng.random_range(0..self.width)] = special;
            }
        }
        row
    }

    /// Uploads a matrix as it is, or as a view that is transposed, or that has an offset and a longer stride.
    fn in_any_layout(&mut self, matrix: &Tensor) -> Tensor {
        let upload =
            |stored: Tensor| stored.contiguous().unwrap().to_device(&test_device()).unwrap();
        let (rows, columns) = matrix.dims2().unwrap();
        match self.rng.random_range(0..4) {
            0 => upload(matrix.t().unwrap()).t().unwrap(),
            1 => {
                let padded = matrix.pad_with_same(0, 1, 0).unwrap().pad_with_same(1, 3, 2).unwrap();
                upload(padded).narrow(0, 1, rows).unwrap().narrow(1, 3, columns).unwrap()
            }
            _ => upload(matrix.clone()),
        }
    }

    /// A table in which few, half or nearly all of the entries are from `choices`, and the rest are 0.
    fn table<T: WithDType>(&mut self, choices: &[T]) -> Tensor {
        let rows = self.argument_rows();
        let share = self.pick(&[0.02, 0.5, 0.98]);
        let entries = (0..rows * self.width)
            .map(|_| if self.rng.random_bool(share) { self.pick(choices) } else { T::zero() });
        let table = Tensor::from_vec(entries.collect(), (rows, self.width), &Device::Cpu).unwrap();
        self.in_any_layout(&table)
    }

    /// `[rows, length]` ids in u32 or i64, of which some are outside the vocabulary.
    pub fn ids(&mut self, rows: usize, length: usize) -> Tensor {
        let ids = (0..rows * length).map(|_| match self.rng.random_range(0..10) {
            0 => self.pick(&[-1, self.width as i64, 1 << 32, u32::MAX.into()]),
            _ => self.rng.random_range(0..self.width as i64),
        });
        let ids = Tensor::from_vec(ids.collect(), (rows, length), &Device::Cpu).unwrap();
        let dtype = self.pick(&[DType::U32, DType::I64]);
        self.in_any_layout(&ids.to_dtype(dtype).unwrap())
    }

    fn histories(&mut self) -> Vec<Vec<u32>> {
        let lengths: Vec<usize> =
            (0..self.argument_rows()).map(|_| self.rng.random_range(0..5)).collect();
        let mut history =
            |length| (0..length).map(|_| self.rng.random_range(0..self.width as u32)).collect();
        lengths.into_iter().map(&mut history).collect()
    }

    fn values<K: Kind>(&mut self, choices: &[K::Value]) -> PerRow<K> {
        let values: Vec<K::Value> = (0..self.argument_rows()).map(|_| self.pick(choices)).collect();
        PerRow::new(&values, &test_device()).unwrap()
    }

    /// Values that decide where a cut falls. The ends of a range, 0 and 1, are not nudged.
    fn borders<K: Kind<Value = f32>>(&mut self, choices: &[f32]) -> PerRow<K> {
        let nudged = |&value: &f32| if value == 1.0 { value } else { value * self.nudge };
        self.values(&choices.iter().map(nudged).collect::<Vec<f32>>())
    }

    /// Appends the filter of this name, with random arguments.
    pub fn append(&mut self, chain: Chain, name: &str) -> Chain {
        const SHARES: [f32; 7] = [0.0, 0.113, 0.517, 0.813, 0.953, 0.991, 1.0];
        const FLOORS: [f32; 6] = [0.0, 1.3e-5, 3.1e-4, 0.021, 0.31, 1.0];
        let device = &test_device();
        let min_keep = self.rng.random_bool(0.4).then(|| self.values(&[1, 2, 5, 1100]));
        let min_keep = min_keep.as_ref();
        match name {
            "greedy" => chain.greedy(),
            "top_k" => chain.top_k(&self.values(&[0, 1, 2, 40, 300, 1500, usize::MAX])),
            "top_p" => chain.top_p(&self.borders(&SHARES), min_keep),
            "min_p" => chain.min_p(&self.borders(&FLOORS), min_keep),
            "top_a" => chain.top_a(&self.borders(&[0.0, 0.0021, 0.21, 7.3]), min_keep),
            "top_h" => chain.top_h(&self.borders(&SHARES), min_keep),
            "top_n_sigma" => chain.top_n_sigma(&self.borders(&[0.0, 0.53, 1.1, 3.3]), min_keep),
            "eta_cutoff" => chain.eta_cutoff(&self.borders(&FLOORS[..5]), min_keep),
            "epsilon_cutoff" => chain.epsilon_cutoff(&self.borders(&FLOORS[..5]), min_keep),
            "typical_p" => chain.typical_p(&self.borders(&SHARES), min_keep),
            "tail_free" => chain.tail_free(&self.borders(&SHARES[1..]), min_keep),
            "survivor_tail_free" => chain.survivor_tail_free(&self.borders(&SHARES[1..]), min_keep),
            "xtc" => chain.xtc(&self.borders(&FLOORS), min_keep),
            "xtc_sparing" => {
                chain.xtc_sparing(&self.borders(&FLOORS), min_keep, &self.table(&[1u8, 7]))
            }
            "mirostat_v1" => chain.mirostat_v1(&self.borders(&[-1.1, 2.1, 6.3, 12.7])),
            "mirostat_v2" => chain.mirostat_v2(&self.borders(&[-1.1, 2.1, 6.3, 12.7, 200.1])),
            "allow_tokens" => chain.allow_tokens(&self.table(&[1u8, 255])),
            "ban_tokens" => chain.ban_tokens(&self.table(&[1u8, 255])),
            "logit_bias" => {
                let rows = self.table(&[GONE, -3.0, 0.5, 30.0]).to_vec2::<f32>().unwrap();
                let pairs: Vec<Vec<(u32, f32)>> =
                    rows.into_iter().map(|row| (0..).zip(row).collect()).collect();
                chain.logit_bias(&TokenBias::new(&pairs, self.width, device).unwrap())
            }
            "repetition_penalty" => {
                chain.repetition_penalty(&self.table(&[1u32, 9]), &self.values(&[0.5, 1.0, 1.3]))
            }
            "repetition_penalty_from_ids" => {
                let rows = self.argument_rows();
                let length = self.pick(&[1, 9, 700]);
                chain.repetition_penalty_from_ids(
                    &self.ids(rows, length),
                    &self.values(&[0.5, 1.0, 1.3]),
                )
            }
            "frequency_presence_penalty" => chain.frequency_presence_penalty(
                &self.table(&[1u32, 9]),
                &self.values(&[-0.3, 0.0, 0.7]),
                &self.values(&[-1.0, 0.0, 2.0]),
            ),
            "encoder_repetition_penalty" => chain.encoder_repetition_penalty(
                &self.table(&[1u32, 9]),
                &self.values(&[0.5, 1.0, 1.3]),
            ),
            "dry" => chain.dry(
                &self.table(&[1u32, 2, 3, 9]),
                &self.values(&[0.0, 0.8]),
                &self.values(&[1.0, 1.75]),
                &self.values(&[1, 3]),
            ),
            "length_decay" => {
                chain.length_decay(&self.table(&[1u8, 2]), &self.values(&[0.0, 1.0, 2.5]))
            }
            "timestamp_rules" if self.width < 4 => chain,
            "timestamp_rules" => {
                let last_text = self.rng.random_range(1..self.width - 2);
                let ids = format!(
                    "no_timestamps_token_id: {}\nstop_token_ids: [{last_text}]",
                    last_text + 1
                );
                let settings = params(&format!("return_timestamps: true\n{ids}"));
                chain.timestamp_rules(
                    &TimestampRules::new(&settings, &self.histories(), device).unwrap(),
                )
            }
            "green_list" => {
                let padded = self.width + self.pick(&[0, 5]);
                chain.green_list(
                    &GreenTokens::new(&GreenList::new(7), &self.histories(), padded, device)
                        .unwrap(),
                )
            }
            "synth_id" => {
                let config = SynthId::new(2, [5, 6, 7]);
                chain.synth_id(
                    &SynthIdBits::new(&config, &self.histories(), self.width, device).unwrap(),
                )
            }
            "temperature" => chain.temperature(&self.values(&[0.0, 0.3, 0.8, 1.0, 4.0])),
            "dynamic_temperature" => chain.dynamic_temperature(
                &self.values(&[0.4, 1.0]),
                &self.values(&[0.0, 1.0, 2.5]),
                &self.values(&[0.0, 1.0, 2.0]),
            ),
            "smoothing" => {
                chain.smoothing(&self.values(&[0.0, 0.05, 0.4]), &self.values(&[1.0, 2.0, 4.0]))
            }
            "adaptive_p" => chain.adaptive_p(&self.values(&[0.0, 0.3, 1.0])),
            "resolve_infinities" => chain.resolve_infinities(),
            "remove_invalid_values" => chain.remove_invalid_values(),
            "guidance" => {
                let rows = self.argument_rows();
                let dtype = self.pick(&[DType::F32, DType::BF16, DType::F16]);
                let unconditional =
                    Self::new(self.rng.random(), (rows, self.width), 1.0).logits(dtype);
                chain.guidance(&unconditional, &self.values(&[0.0, 1.0, 1.5, 3.0]))
            }
            _ => panic!("{name} is no filter"),
        }
    }
}
