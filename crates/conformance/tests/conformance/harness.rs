//! The tools that the tuner and this suite trust.

use tilehone_core::accuracy::Tolerance;
use tilehone_core::*;

use crate::support::memory::Guarded;
use crate::support::report::{Expected, Limit, Report};
use crate::support::{Rng, device};

#[test]
fn the_devices_product_is_the_hosts() {
    let report = Report::default();
    let formats = WeightFormat::ALL;
    let plain = formats
        .into_iter()
        .flat_map(|format| [(300, 577, 11), (17, 72, 1)].map(|sizes| (format, WeightLayout::Plain, sizes)));
    for (format, layout, (rows, columns, count)) in
        plain.chain([(WeightFormat::Fp8, WeightLayout::Preshuffled, (272, 384, 9))])
    {
        let mut rng = Rng(rows as u64);
        let values: Vec<_> =
            (0..rows * columns).map(|index| rng.uniform(-1.0, 1.0) * (1 + index / 50 % 7) as f32).collect();
        let (w, vectors) = (reference::quantize(format.scheme(), &values, columns), rng.signed(1.0, count * columns));
        let codes = match layout {
            WeightLayout::Plain => Guarded::of(&w.codes),
            WeightLayout::Preshuffled => Guarded::of(&Shuffle::weights(16, columns).apply(&w.codes)),
        };
        let (scales, subject) = (Guarded::of(&w.scales), format!("{rows} x {columns} {format:?} {layout:?}"));
        let matrix = Matrix { codes: codes.mem(), scales: scales.mem(), layout, ..w.matrix(format) };
        let Some(got) = report.ok(&subject, device().harness().product(&matrix, &vectors)) else { continue };
        let (values, limit) = (
            reference::product(&w.matrix(format), &vectors).unwrap(),
            Limit::Within(Tolerance { row: 2e-6, cosine: None }),
        );
        report.check(subject, Expected { rows: (0..count).collect(), columns: rows, values, limit }.miss(&got));
    }
}

#[test]
fn a_product_refuses_a_matrix_that_is_smaller_than_its_sizes_say() {
    let (codes, scales) = (Guarded::new(128), Guarded::new(4));
    let (format, layout) = (WeightFormat::Fp8, WeightLayout::Plain);
    let matrix = Matrix { codes: codes.mem(), scales: scales.mem(), format, layout, rows: 128, columns: 128 };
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
