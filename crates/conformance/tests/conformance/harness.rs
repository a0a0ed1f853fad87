//! The tools that the tuner and this suite trust.

use tilehone_core::accuracy::Tolerance;
use tilehone_core::*;

use crate::support::memory::Guarded;
use crate::support::report::{Expected, Limit, Report};
use crate::support::{Rng, device, for_each_format};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, fp8_32x32: Fp8Tiles, bf16: Unquantized]
    [the_devices_product_is_the_hosts]
}

fn the_devices_product_is_the_hosts(format: WeightFormat) {
    let report = Report::default();
    let plain = Variant::all(format)
        .flat_map(|variant| [(300, 577, 11), (17, 72, 1)].map(|sizes| (variant, WeightLayout::Plain, sizes)));
    let shuffled = (format == WeightFormat::Fp8).then_some((Variant::USUAL, WeightLayout::Preshuffled, (272, 384, 9)));
    for (variant, layout, (rows, columns, count)) in plain.chain(shuffled) {
        let (scheme, mut rng) = (format.scheme_of(variant), Rng(rows as u64));
        let values: Vec<_> =
            (0..rows * columns).map(|index| rng.uniform(-1.0, 1.0) * (1 + index / 50 % 7) as f32).collect();
        let (w, vectors) = (reference::quantize(scheme, &values, columns), rng.signed(1.0, count * columns));
        let zeros = variant.zero_points.then(|| Vec::from_iter((0..w.scales.len() / 2).map(|_| rng.below(16) as u8)));
        let global_scale = format.has_global_scale().then(|| Dtype::F32.encode(&[-0.3]));
        let host = Matrix {
            zeros: zeros.as_deref().map(Mem::Host),
            global_scale: global_scale.as_deref().map(Mem::Host),
            ..w.matrix()
        };
        let values = reference::product(&host, &vectors).unwrap();

        let codes = match layout {
            WeightLayout::Plain => Guarded::of(&w.codes),
            WeightLayout::Preshuffled => Guarded::of(&Shuffle::weights(16, columns).apply(&w.codes)),
        };
        let (scales, extras) =
            (Guarded::of(&w.scales), [&zeros, &global_scale].map(|bytes| bytes.as_deref().map(Guarded::of)));
        let [zeros, global_scale] = extras.each_ref().map(|bytes| bytes.as_ref().map(Guarded::mem));
        let matrix = Matrix { codes: codes.mem(), scales: scales.mem(), zeros, global_scale, layout, ..host };
        let subject = format!("{rows} x {columns} {format:?} {variant:?} {layout:?}");
        let Some(got) = report.ok(&subject, device().harness().product(&matrix, &vectors)) else { continue };
        let limit = Limit::Within(Tolerance { row: 2e-6, cosine: None });
        report.check(subject, Expected { rows: (0..count).collect(), columns: rows, values, limit }.miss(&got));
    }
}

#[test]
fn a_product_refuses_a_matrix_that_is_smaller_than_its_sizes_say() {
    let (codes, scales) = (Guarded::new(128), Guarded::new(4));
    let matrix = Matrix::plain(WeightFormat::Fp8.scheme(), codes.mem(), scales.mem(), 128, 128);
    assert!(matches!(device().harness().product(&matrix, &[0.0; 128]), Err(Error::Operand { name: "codes", .. })));
}

#[test]
fn random_data_is_seeded_and_has_the_asked_spread() {
    let uniform = 12f32.sqrt().recip();
    let kinds = [
        (Random::E4m3(64.0), 1, 0.0, 64.0),
        (Random::Bytes(120, 123), 1, 121.5, 1.25f32.sqrt()),
        (Random::Bytes(0, 255), 1, 127.5, 256.0 * uniform),
        (Random::Uniform(1.0, 3.0), 4, 2.0, 2.0 * uniform),
        (Random::Normal(Dtype::Bf16, 2.0), 2, 0.0, 2.0),
        (Random::Normal(Dtype::F16, 2.0), 2, 0.0, 2.0),
        (Random::Normal(Dtype::F32, 0.5), 4, 0.0, 0.5),
    ];
    for (kind, element_bytes, mean, deviation) in kinds {
        let [first, again, other] = [1, 1, 2].map(|seed| Guarded::random(50_001 * element_bytes, kind, seed));
        assert!(
            first.bytes() == again.bytes() && first.bytes() != other.bytes() && first.breach().is_none(),
            "{kind:?}"
        );
        let values = match kind {
            Random::E4m3(_) => first.bytes().into_iter().map(|code| E4m3(code).to_f32()).collect(),
            Random::Bytes(..) => first.bytes().into_iter().map(f32::from).collect(),
            Random::Uniform(..) => first.values(Dtype::F32),
            Random::Normal(dtype, _) => first.values(dtype),
        };
        let moment =
            |power| values.iter().map(|value| ((value - mean) / deviation).powi(power)).sum::<f32>() / 50_001.0;
        assert!(moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.1, "{kind:?}: {} and {}", moment(1), moment(2));
    }
}

#[test]
fn poison_and_infinities_are_counted() {
    for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
        let mut memory = Guarded::new(70_003 * dtype.bytes());
        assert_eq!(device().harness().count_non_finite(memory.mem(), dtype), Ok(70_003));
        let mut values = vec![65_000.0; 70_003];
        (values[0], values[70_002]) = (f32::NAN, f32::NEG_INFINITY);
        memory.write(0, &dtype.encode(&values));
        assert_eq!(device().harness().count_non_finite(memory.mem(), dtype), Ok(2));
    }
}

#[test]
fn a_race_runs_and_times_every_contestant() {
    let mut targets = [Guarded::new(1 << 16), Guarded::new(1 << 16)];
    let race = Race { contestants: 2, rounds: 3, lead_in: true };
    let mut fill = |index: usize, stream| device().fill(stream, targets[index].mem_mut(), index as u8);
    // SAFETY: the targets outlive the race, and the stream is not kept.
    #[allow(unsafe_code)]
    let times = unsafe { device().harness().race(race, &mut fill) }.unwrap();
    assert!(
        times.len() == 2 && times.iter().all(|times| times.len() == 3 && times.iter().all(|&us| us > 0.0)),
        "{times:?}"
    );
    assert_eq!(targets.map(|target| target.bytes()[9]), [0, 1]);
    let limits = device().harness().limits().unwrap();
    assert!(limits.bytes_per_us.is_normal() && limits.flops_per_us.is_normal(), "{limits:?}");
}

#[test]
fn the_judge_points_at_one_wrong_element() {
    let expected = Expected { rows: vec![0, 9], columns: 2, values: vec![1.0; 4], limit: Limit::Exact(Dtype::Bf16) };
    assert_eq!(expected.miss(&[1.0; 4]), None);
    let miss = expected.miss(&[1.0, 1.0, 1.0, f32::NAN]).unwrap();
    assert!(miss.contains("rows 1/2 in 9..=9") && miss.contains("first [9,1] got NaN"), "{miss}");
}
