//! The gating functions, on a row at a time.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use tilehone_core::Activation;

/// Replaces `gate` by the gating function of it and `up`, capped at `limit`.
#[inline(always)]
pub fn apply(activation: Activation, limit: f32, [b, c]: [f32; 2], gate: &mut [f32], up: &[f32]) {
    match activation {
        Activation::Silu | Activation::Swiglu => {
            let (slope, offset) = if activation == Activation::Swiglu { (1.702, 1.0) } else { (1.0, 0.0) };
            capped(
                limit,
                gate,
                up,
                #[inline(always)]
                |g, u| g / (1.0 + exp(-slope * g)) * (u + offset),
            );
        }
        Activation::Gelu => capped(limit, gate, up, |g, u| 0.5 * g * libm::erfcf(-g * FRAC_1_SQRT_2) * u),
        Activation::GeluTanh => {
            /// Twice the root of 2 / pi, since half of 1 + tanh(z) is the sigmoid of 2z.
            const SLOPE: f32 = 1.595_769;
            capped(
                limit,
                gate,
                up,
                #[inline(always)]
                |g, u| g / (1.0 + exp(-SLOPE * (g + 0.044_715 * (g * g * g)))) * u,
            );
        }
        Activation::Situv2 => {
            capped(limit, gate, up, |g, u| b * libm::tanhf(g / b) / (1.0 + exp(-g)) * c * libm::tanhf(u / c));
        }
    }
}

#[inline(always)]
fn capped(limit: f32, gate: &mut [f32], up: &[f32], function: impl Fn(f32, f32) -> f32) {
    for (gate, &up) in gate.iter_mut().zip(up) {
        *gate = function(clamp(*gate, f32::NEG_INFINITY, limit), clamp(up, -limit, limit));
    }
}

/// Keeps NaN, like `f32::clamp`, but has no panic to stop vectorising.
#[inline(always)]
fn clamp(value: f32, least: f32, most: f32) -> f32 {
    let value = if value < least { least } else { value };
    if value > most { most } else { value }
}

/// e^x within a few last places. It stops falling at e^-87, and is infinite from about e^88.4.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this rounds to an integer and leaves that, plus the exponent bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    /// ln 2 in two parts, the first short enough for exact products.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = clamp(x, -87.0, 89.0);
    let shifted = x * LOG2_E + ROUND;
    let twos = shifted - ROUND;
    let rest = x - twos * LN_2[0] - twos * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    series * f32::from_bits(shifted.to_bits() << 23)
}

#[cfg(test)]
mod tests {
    use tilehone_core::reference::activate;

    use super::*;

    #[test]
    fn every_activation_is_within_a_millionth_of_the_reference() {
        for activation in Activation::ALL {
            for limit in [7.0, f32::INFINITY] {
                for gate in (-20_000..20_000).map(|step| step as f32 / 100.0).chain([-1e30, 1e30]) {
                    let (mut got, want) = ([gate], activate(activation, limit, [4.0, 25.0], gate, -9.0));
                    apply(activation, limit, [4.0, 25.0], &mut got, &[-9.0]);
                    assert!((got[0] - want).abs() <= 1e-6 * want.abs() + 1e-34, "{activation:?} of {gate}: {got:?}");
                }
                let mut got = [f32::NAN, 1.0];
                apply(activation, limit, [4.0, 25.0], &mut got, &[1.0, f32::NAN]);
                assert!(got.iter().all(|value| value.is_nan()));
            }
        }
    }
}
