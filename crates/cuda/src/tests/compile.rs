use super::*;
use crate::runtime::{Source, cache::Cache};
use crate::{gemm, lab, moe as m, quantize};
use rayon::prelude::*;
use std::collections::HashSet;
use tilehone_core::*;

#[test]
fn probe() {
    let mut sources: Vec<Source> = lab::sources().into_iter().chain(quantize::sources()).collect();
    for layout in [WeightLayout::Plain, WeightLayout::Preshuffled] {
        for c in &gemm::REGISTRY.configs {
            sources.extend(c.sources(&GemmProblem { m: 1, n: 7168, k: 7168, layout }).unwrap_or_default());
        }
    }
    for w in [WeightFormat::Fp8, WeightFormat::Mxfp4, WeightFormat::Mxfp8] {
        for &a in w.activations() {
            for c in m::REGISTRY.configs.iter().filter(|c| c.stage == 1) {
                sources.extend(m::Pair([*c, m::Config { stage: 2, ..*c }]).all_sources(&moe(w, a)));
            }
        }
    }
    let filter = std::env::var("F").unwrap();
    let mut seen = HashSet::new();
    let label = |s: &Source| {
        format!(
            "{} {} ",
            s.id().0,
            s.id().1.iter().skip(1).map(|(k, v)| format!("{k}={v}")).collect::<Vec<_>>().join(" ")
        )
    };
    sources.retain(|s| {
        seen.insert(s.id())
            && filter.split('|').any(|f| {
                f.split(' ').all(|w| label(s).contains(&if w.contains('=') { format!(" {w} ") } else { w.into() }))
            })
    });
    let cache = Cache::from_env();
    sources.par_iter().for_each(|s| {
        let t = std::time::Instant::now();
        match s.binary(chip().arch, cache.as_ref()) {
            Ok(b) => {
                std::fs::write("/tmp/last.cubin", &b.cubin).unwrap();
                let regs = b
                    .log
                    .lines()
                    .find_map(|l| l.split("Used ").nth(1))
                    .unwrap_or("")
                    .split(',')
                    .next()
                    .unwrap()
                    .to_string();
                let stack = b
                    .log
                    .lines()
                    .filter(|l| (l.contains("stack frame") && !l.contains(" 0 bytes stack")) || l.contains("warning"))
                    .collect::<Vec<_>>();
                println!(
                    "{}{:.1}s {regs} {:?} {stack:?}",
                    label(s),
                    t.elapsed().as_secs_f32(),
                    b.complaints().iter().map(|c| &c[..c.len().min(200)]).collect::<Vec<_>>()
                )
            }
            Err(e) => println!("{}", e.to_string().chars().take(1800).collect::<String>()),
        }
    });
}
