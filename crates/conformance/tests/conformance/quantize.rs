//! The stand-alone quantisers, bit for bit against the reference.

use tilehone_core::*;

use crate::support::kernels::side_by_side;
use crate::support::memory::Guarded;
use crate::support::report::{Report, differing_bytes};
use crate::support::run::breach;
use crate::support::{Rng, device, for_each_format};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, fp8_32x32: Fp8Tiles]
    [
        any_size_is_quantised_bit_for_bit,
        ties_and_their_neighbours_round_as_in_the_reference,
        groups_from_subnormal_to_huge_are_quantised_bit_for_bit,
        nan_and_infinity_spoil_their_own_group_alone,
    ]
}

const DTYPES: [Dtype; 3] = [Dtype::Bf16, Dtype::F16, Dtype::F32];

/// The device's codes and scales, or `None` after a failure.
pub fn quantize(report: &Report, spec: QuantizeSpec, x: &[u8]) -> Option<[Vec<u8>; 2]> {
    let (x, mut codes, mut scales) =
        (Guarded::of(x), Guarded::new(spec.code_bytes()), Guarded::new(spec.scale_bytes()));
    let args = QuantizeArgs { x: x.mem(), codes: codes.mem_mut(), scales: scales.mem_mut() };
    let done = device().quantize(Stream::DEFAULT, &spec, args).and_then(|()| device().synchronize(Stream::DEFAULT));
    report.ok(format_args!("{spec:?}"), done)?;
    report.check(format_args!("{spec:?}"), breach([("codes", &codes), ("scales", &scales)]));
    Some([codes.bytes(), scales.bytes()])
}

/// The schemes of a format. Those of FP8 activations go with FP8 weights.
fn schemes(format: WeightFormat) -> impl Iterator<Item = QuantScheme> {
    let owner = |scheme: &QuantScheme| WeightFormat::ALL.into_iter().find(|format| format.scheme().name == scheme.name);
    QuantScheme::all().filter(move |scheme| owner(scheme).unwrap_or(WeightFormat::Fp8) == format)
}

/// Compares each scheme and type on the matrices, of (rows, columns, values), that `make` gives for them.
fn compare(format: WeightFormat, make: impl Fn(QuantScheme, Dtype) -> Vec<(usize, usize, Vec<f32>)> + Sync) {
    let report = Report::default();
    let pairs: Vec<_> = schemes(format).flat_map(|scheme| DTYPES.map(|dtype| (scheme, dtype))).collect();
    side_by_side(&pairs, |&(scheme, dtype)| {
        for (rows, columns, values) in make(scheme, dtype) {
            let (spec, x) = (QuantizeSpec { scheme, dtype, rows, columns }, dtype.encode(&values));
            let Some([codes, scales]) = quantize(&report, spec, &x) else { continue };
            let want = reference::quantize(scheme, &dtype.decode(&x), columns);
            report.check(format_args!("scales of {spec:?}"), differing_bytes(&scales, &want.scales));
            report.check(format_args!("codes of {spec:?}"), differing_bytes(&codes, &want.codes));
        }
    });
}

fn any_size_is_quantised_bit_for_bit(format: WeightFormat) {
    let sizes = [
        (0, 128),
        (3, 0),
        (1, 1),
        (5, 7),
        (3, 33),
        (2, 72),
        (129, 100),
        (130, 129),
        (200, 576),
        (40, 4096),
        (3, 20_001),
    ];
    compare(format, |_, _| {
        sizes.map(|(rows, columns)| (rows, columns, Rng(columns as u64).signed(9.0, rows * columns))).into()
    });
}

fn ties_and_their_neighbours_round_as_in_the_reference(format: WeightFormat) {
    compare(format, |scheme, _| {
        let ladder: Vec<f32> = match scheme.element {
            Element::E2m1 => (0..8).map(|code| E2m1(code).to_f32()).collect(),
            Element::Int4 => (0..=8).map(|step| step as f32).collect(),
            _ => (0..0x7F).map(|code| E4m3(code).to_f32()).collect(),
        };
        let ties = ladder.windows(2).map(|pair| pair[0].midpoint(pair[1]));
        let near: Vec<_> = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up(), -tie, -0.0]).collect();
        // Each group opens with the top value, which fixes its scale.
        let (top, width) = (scheme.element.describe().largest, scheme.group.1.min(32));
        let row: Vec<_> = near.chunks(width - 1).flat_map(|group| [&[top], group].concat()).collect();
        [1.0, 0.125, 3.0, 0.7].map(|factor| (1, row.len(), row.iter().map(|value| value * factor).collect())).into()
    });
}

fn groups_from_subnormal_to_huge_are_quantised_bit_for_bit(format: WeightFormat) {
    compare(format, |scheme, dtype| {
        let (exponents, largest) = match dtype {
            Dtype::F16 => (-26..=15, 65504.0),
            Dtype::Bf16 => (-135..=127, f32::from_bits(0x7F7F_0000)),
            Dtype::F32 => (-151..=127, f32::MAX),
        };
        let (mut rng, width, mut row) = (Rng(1), scheme.group.1.min(BLOCK), Vec::new());
        // 1.5 and 1.75 are where the MX scales step up.
        let tops = [1.0, 1.5, 1.5f32.next_up(), 1.507_812_5, 1.75, 1.75f32.next_up(), 1.757_812_5];
        for (exponent, top) in exponents.flat_map(|exponent| tops.map(|top| (exponent, top))) {
            let group = rng.signed(top, width - 1).into_iter().chain([-top]);
            row.extend(group.map(|value| (f64::from(value) * 2f64.powi(exponent)) as f32));
        }
        row.extend(vec![0.0; width].into_iter().chain(vec![-0.0; width]).chain([largest, -largest, 1.0]));
        if scheme.group.1 == WHOLE_ROW {
            row.resize(row.len().next_multiple_of(width), 0.0);
            return vec![(row.len() / width, width, row)];
        }
        vec![(1, row.len(), row)]
    });
}

fn nan_and_infinity_spoil_their_own_group_alone(format: WeightFormat) {
    let report = Report::default();
    for (scheme, bad) in schemes(format).flat_map(|scheme| [(scheme, f32::NAN), (scheme, f32::NEG_INFINITY)]) {
        let (spec, mut values) = (QuantizeSpec { scheme, dtype: Dtype::Bf16, rows: 1, columns: 384 }, vec![1.75; 384]);
        values[200] = bad;
        let Some([codes, scales]) = quantize(&report, spec, &spec.dtype.encode(&values)) else { continue };
        let got = reference::Quantized { scheme, rows: 1, columns: 384, codes, scales }.dequantize();
        let spoilt = |values: &[f32]| values.iter().map(|value| u8::from(!value.is_finite())).collect::<Vec<_>>();
        let want = reference::round_trip(scheme, &values, 384);
        report.check(format_args!("{bad} in {scheme:?}"), differing_bytes(&spoilt(&got), &spoilt(&want)));
    }
}
