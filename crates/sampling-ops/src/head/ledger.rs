//! A head's choice between its bounds and the whole product.
//!
//! Bounds save most of the work on a real model's usual rows. They save nothing on a flat row, or on weights with no
//! structure, and that shows only after they have been paid for. So a head keeps an account of what its bounds have cost
//! beside the whole product, and takes the product while that account is too far in debt.
//!
//! Every cost here is counted as the bytes that could be read from memory in that time. None is timed, so a busy
//! machine makes the same choices as an idle one.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

/// What the first pass costs for each weight: for one state, and for each further state in the same pass.
const SCAN: (f32, f32) = (0.5, 0.25);
/// What the whole product costs for each weight and each state after the first.
const FURTHER_PRODUCT: f32 = 0.4;
/// What it costs to write one token's bound for one state, and to search those bounds.
const BOUND: f32 = 24.0;
/// Rows that are picked out of the weights are read this many times more slowly than all of them in order.
const SCATTERED: f32 = 1.5;
/// The share of the whole product's cost that the tokens which are picked out of one call can have. Past that, the
/// product is the cheaper way to go on.
const MOST_PICKED_SHARE: f32 = 0.7;
/// Each whole product pays off this share of its own cost. Bounds that never pay therefore add only that share.
const REPAYMENT: f32 = 0.03;
/// The debt that is allowed, in whole products. It lets the bounds go on after a few bad rows.
const ALLOWED_DEBT: f32 = 2.0;

/// The costs of one call of a head.
#[derive(Clone, Copy)]
pub(crate) struct Prices {
    /// The whole product, for all the call's states.
    pub(crate) product: f32,
    /// The first pass, for all the call's states.
    pub(crate) scan: f32,
    /// One token's second, tighter bound.
    pub(crate) tighter_bound: f32,
    /// One token's true logit.
    pub(crate) logit: f32,
}

impl Prices {
    /// The prices of `tokens` logits for each of `states` hidden states that are `width` long.
    pub(super) fn new(cost_of_weight: f32, tokens: usize, width: usize, states: usize) -> Self {
        let (tokens, width, states) = (tokens as f32, width as f32, states as f32);
        Self {
            product: tokens * width * (cost_of_weight + (states - 1.0) * FURTHER_PRODUCT),
            scan: tokens * (width * (SCAN.0 + (states - 1.0) * SCAN.1) + states * BOUND),
            tighter_bound: SCATTERED * width * SCAN.0,
            logit: SCATTERED * width * cost_of_weight,
        }
    }
}

/// What one call may spend on the tokens that it picks out. All its rows draw on it, from any thread.
pub(crate) struct Budget {
    pub(crate) prices: Prices,
    spent: AtomicI64,
    has_refused: AtomicBool,
}

impl Budget {
    pub(crate) fn new(prices: Prices) -> Self {
        Self { prices, spent: AtomicI64::new(0), has_refused: AtomicBool::new(false) }
    }

    fn limit(&self) -> i64 {
        (MOST_PICKED_SHARE * self.prices.product) as i64
    }

    /// Spends `cost` and returns true, unless that much is not left.
    pub(crate) fn try_spend(&self, cost: f32) -> bool {
        let add = |spent: i64| Some(spent + cost as i64).filter(|&total| total <= self.limit());
        let is_spent = self.spent.fetch_update(Relaxed, Relaxed, add).is_ok();
        self.has_refused.fetch_or(!is_spent, Relaxed);
        is_spent
    }

    /// Whether the rows together have asked for more than there is. That does not depend on the order in which they ask.
    pub(crate) fn has_refused(&self) -> bool {
        self.has_refused.load(Relaxed)
    }

    /// Counts all that is left as spent.
    pub(crate) fn spend_all(&self) {
        self.spent.store(self.limit(), Relaxed);
    }
}

/// What a head's bounds have cost beyond the whole product, less what they have saved since. It is never negative.
#[derive(Default)]
pub(crate) struct Ledger {
    debt: AtomicI64,
}

impl Ledger {
    /// Whether a call with these `prices` should try the bounds. If not, it is taken to run the whole product.
    pub(crate) fn allows_bounds(&self, prices: Prices) -> bool {
        if prices.scan >= prices.product {
            return false;
        }
        let is_in_debt = self.debt.load(Relaxed) as f32 > ALLOWED_DEBT * prices.product;
        if is_in_debt {
            self.debt.fetch_sub((REPAYMENT * prices.product).ceil() as i64, Relaxed);
        }
        !is_in_debt
    }

    /// Enters a call that has tried the bounds. The call is charged for the first pass and for what it has spent of its
    /// `budget`. It is credited with the whole product, unless one of its rows still `needs_product`.
    pub(crate) fn enter(&self, budget: Budget, needs_product: bool) {
        let Budget { prices, spent, .. } = budget;
        let saved = if needs_product { 0.0 } else { prices.product };
        self.debt.fetch_add(spent.into_inner() + (prices.scan - saved) as i64, Relaxed);
        self.debt.fetch_max(0, Relaxed);
    }
}
