//! A program written against release 0.1. It must go on compiling and passing with no edit.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use tilehone::*;

const GEMM: GemmProblem = GemmProblem { m: 2, n: 128, k: 100, layout: WeightLayout::Plain };
const MOE: MoeProblem = MoeProblem {
    token: 1,
    model_dim: 128,
    inter_dim: 128,
    expert: 1,
    topk: 1,
    activation: Activation::Silu,
    dtype: Dtype::Bf16,
    activations: ActivationFormat::Fp8,
    weights: WeightFormat::Fp8,
    doweight_stage1: false,
};
/// The e4m3 code of 1.
const ONE: u8 = 0x38;

fn cpu() -> Device {
    Device::new(Place::Host, Settings { tables: Arc::new(Tables::default()), strict: false, record: None }).unwrap()
}

#[test]
#[expect(clippy::type_complexity, reason = "one signature names every enum")]
fn every_enum_is_matched_with_no_wildcard() {
    let count: fn((Activation, ActivationFormat, Dtype, ExpertFilter, GemmInput, Mem<'_>, MemMut<'_>)) -> usize =
        |(
            Activation::Silu | Activation::Gelu | Activation::Swiglu,
            ActivationFormat::Fp8 | ActivationFormat::Mxfp8 | ActivationFormat::Mxfp4 | ActivationFormat::Unquantized,
            Dtype::Bf16 | Dtype::F16 | Dtype::F32,
            ExpertFilter::None | ExpertFilter::Mask(_) | ExpertFilter::Map(_),
            GemmInput::Quantized { scale_strides: [_, _] } | GemmInput::Values(_),
            Mem::Host(_) | Mem::Device(_),
            MemMut::Host(_) | MemMut::Device(_),
        )| 7;
    let (input, mem, mem_mut) = (GemmInput::Values(Dtype::F16), Mem::Host(&[]), MemMut::Host(&mut []));
    assert_eq!(count((MOE.activation, MOE.activations, MOE.dtype, ExpertFilter::None, input, mem, mem_mut)), 7);
    let (Place::Host | Place::Cuda(_)) = default_place();
    let (Problem::Gemm(_) | Problem::Moe(_)) = Problem::Gemm(GEMM);
    let (QuantScheme::Fp8Rows | QuantScheme::Fp8Blocks | QuantScheme::Mxfp8 | QuantScheme::Mxfp4) = QuantScheme::ALL[0];
    let (Step::Exact | Step::Padded | Step::Nearest | Step::Borrowed | Step::Default) = Step::ALL[0];
    let (WeightFormat::Fp8 | WeightFormat::Mxfp4 | WeightFormat::Mxfp8) = MOE.weights;
    let (WeightLayout::Plain | WeightLayout::Preshuffled) = GEMM.layout;
    assert_eq!([WeightFormat::Mxfp4 as u8, ActivationFormat::Mxfp4 as u8, QuantScheme::Mxfp4 as u8], [1, 2, 3]);
}

#[test]
fn sizes_are_known_while_compiling() {
    const SHAPE: ExpertShape = MOE.expert_shape();
    const ROWS: QuantizeSpec = QuantizeSpec { scheme: QuantScheme::Fp8Rows, dtype: Dtype::F32, rows: 3, columns: 130 };
    const SIZES: [usize; 13] = [
        GEMM.k_blocks(),
        GEMM.padded_k(),
        GemmSpec::tuned(GEMM).x_scale_bytes(),
        SHAPE.gate_bytes().1,
        SHAPE.down_bytes().0,
        SHAPE.expert_bytes(),
        WeightFormat::Mxfp4.row_bytes(9),
        WeightFormat::Mxfp8.scale_bytes(3, 33),
        WeightFormat::Mxfp4.activations().len(),
        WeightFormat::Fp8.scheme().group().0,
        ROWS.code_bytes(),
        ROWS.scale_bytes(),
        Problem::Moe(MOE).with_tokens(9).tokens(),
    ];
    assert_eq!(SIZES, [1, 128, 8, 4, 16384, 49164, 5, 6, 3, 128, 390, 24, 9]);
    const { assert!(!MOE.has_shared_expert() && ActivationFormat::Unquantized.scheme().is_none()) };
    assert_eq!(const { QuantScheme::Fp8Rows.format() }, WeightFormat::Fp8);
    assert_eq!(const { GemmInput::row_major(&GEMM) }, GemmInput::Quantized { scale_strides: [1, 1] });
    assert_eq!(const { GemmInput::column_major(&GEMM) }, GemmInput::Quantized { scale_strides: [1, 4] });
}

#[test]
fn problems_print_compare_and_serialise_as_they_did() {
    let problems = [Problem::Gemm(GEMM), Problem::Moe(MOE)];
    assert!(problems.is_sorted() && HashSet::from(problems).len() == 2);
    assert_eq!(
        problems.map(|problem| problem.to_string()),
        ["M=2 N=128 K=100", "token=1 model_dim=128 inter_dim=128 expert=1 topk=1 Silu Bf16 w=Fp8 a=Fp8"]
    );
    let stored = r#"[{"Gemm":{"m":2,"n":128,"k":100,"layout":"Plain"}},{"Moe":{"token":1,"model_dim":128,
        "inter_dim":128,"expert":1,"topk":1,"activation":"Silu","dtype":"Bf16","activations":"Fp8","weights":"Fp8",
        "doweight_stage1":false}}]"#;
    assert_eq!(serde_json::from_str::<[Problem; 2]>(stored).unwrap(), problems);
    assert_eq!(serde_json::to_string(&problems).unwrap(), stored.split_whitespace().collect::<String>());
    assert_eq!((problems[0].flops(), problems[1].validate()), (51200.0, Ok(())));
    assert!(matches!(GemmProblem { n: 0, ..GEMM }.validate(), Err(Error::Unsupported(_))));
    assert!(MoeProblem { topk: 0, ..MOE }.validate().is_err() && MOE.expert_shape().validate().is_ok());
}

#[test]
fn a_linear_layer_runs() -> Result<()> {
    let (device, stream) = (cpu(), Stream::DEFAULT);
    let DeviceInfo { target: Target { gfx, cu_num }, card: _, driver, compiler: _, cache_bytes: _, memory_bytes: _ } =
        device.info();
    assert!(!gfx.is_empty() && *cu_num > 0 && driver.is_empty());
    let blocks = QuantizeSpec { scheme: QuantScheme::Fp8Blocks, dtype: Dtype::F32, rows: 128, columns: 100 };
    let (mut codes, mut w_scale): (Buffer, _) = (device.alloc(blocks.code_bytes())?, [0.0_f32]);
    let args = QuantizeArgs { x: Mem::of(&[0.5_f32; 12800]), codes: codes.mem_mut(), scales: MemMut::of(&mut w_scale) };
    blocks.check(&args, Place::Host)?;
    device.quantize(stream, &blocks, args)?;
    let mut w = device.alloc(128 * GEMM.padded_k())?;
    device.pack_linear(stream, 128, 100, codes.mem(), w.mem_mut())?;

    let input = GemmInput::row_major(&GEMM);
    let spec = GemmSpec { problem: GEMM, input, out: Dtype::F16, bias: None, constant_weights: true };
    spec.validate()?;
    let plan: GemmPlan = device.plan_gemm(&spec)?;
    let (mut out, mut workspace) = ([0_u8; 512], device.alloc(plan.workspace_bytes())?);
    let args = GemmArgs {
        x: Mem::Host(&[ONE; 200]),
        x_scale: Some(Mem::of(&[1.0_f32, 2.0])),
        w: w.mem(),
        w_scale: Mem::of(&w_scale),
        bias: None,
        out: MemMut::Host(&mut out),
        workspace: workspace.mem_mut(),
    };
    spec.check(&args, Place::Host, plan.workspace_bytes())?;
    plan.run(stream, args)?;
    device.synchronize(stream)?;
    assert_eq!(Dtype::F16.decode(&out), [[50.0; 128], [100.0; 128]].concat());

    fn step_of<P: ?Sized>(plan: &Plan<P>) -> Step {
        let Choice { step, kernel: Kernel { libtype: _, name: _, name2: _ }, origin: _, fallback: _, .. } =
            plan.choice();
        *step
    }
    let stats: Stats = device.stats();
    assert_eq!((step_of(&plan), stats[Step::Default], stats.untuned()), (Step::Default, 1, 1));
    Ok(())
}

#[test]
fn experts_run() -> Result<()> {
    let (device, stream) = (cpu(), Stream::DEFAULT);
    let shape = ExpertShape { expert: 1, model_dim: 128, inter_dim: 128, format: WeightFormat::Fp8 };
    let (codes, scales) = (device.upload(&[ONE; 32768])?, [0.25_f32, 1.0 / 128.0, 1.0 / 128.0]);
    let weights = ExpertWeights {
        shape,
        w1: codes.mem(),
        w2: codes.mem().slice(0..16384),
        w1_scale: Mem::of(&scales[..2]),
        w2_scale: Mem::of(&scales[2..]),
        bias1: None,
        bias2: None,
    };
    weights.check(Place::Host)?;
    let layout = device.expert_layout(stream, &weights)?;
    assert_eq!(layout, ExpertLayout { shape, bias1: false, bias2: false, folded: false, bytes: 49344 });
    let mut packed = device.alloc(layout.bytes)?;
    device.pack_experts(stream, &weights, &layout, packed.mem_mut())?;

    let spec = MoeSpec { problem: MOE, layout, filter: ExpertFilter::None, swiglu_limit: None };
    assert_eq!((spec.validate(), spec.limit()), (Ok(()), f32::INFINITY));
    let plan: MoePlan = device.plan_moe(&spec)?;
    let (x, mut out) = (Dtype::Bf16.encode(&[1.0; 128]), [0_u8; 256]);
    let mut workspace = device.alloc(plan.workspace_bytes())?;
    let args = MoeArgs {
        x: Mem::Host(&x),
        weights: packed.mem(),
        topk_weight: Mem::of(&[0.5_f32]),
        topk_ids: Mem::of(&[0_i32]),
        filter: None,
        out: MemMut::Host(&mut out),
        workspace: workspace.mem_mut(),
    };
    spec.check(&args, Place::Host, plan.workspace_bytes())?;
    plan.run(stream, args)?;
    assert_eq!(Dtype::Bf16.decode(&out), [16.0; 128]);
    Ok(())
}

#[test]
fn tables_are_read_and_asked() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let file: PathBuf = folder.path().join("a8w8_blockscale_tuned_gemm.csv");
    let header = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio";
    let row = "sm90_h100,132,64,128,100,cublaslt,1295,1,9.0,cublaslt_blockscale,1,1,0";
    std::fs::write(&file, format!("{header}\n{row}\n")).unwrap();
    let tables = Tables::read(&[&file])?;
    let (target, problem) = (Target { gfx: "sm90_h100".into(), cu_num: 132 }, Problem::Gemm(GEMM).with_tokens(64));
    let row = tables.get(&target, &problem, false).unwrap();
    let Origin { path: _, line } = &row.origin;
    assert_eq!((row.problem, &row.target, row.us, row.fallback, *line), (problem, &target, Some(9.0), false, 2));
    assert_eq!((row.kernel.libtype, tables.serves(row)), (Libtype::Cublaslt, 32..=64));
    assert_eq!((tables.files(), tables.warnings().len(), tables.rows().count()), (&[file.clone()][..], 0, 1));

    let found = tables.lookup(&target, &problem.with_tokens(40), |kernel: &Kernel| kernel.name2.is_none());
    assert_eq!((found.step, found.row, found.passed_over.len()), (Step::Padded, Some(row), 0));
    assert!(tables.explain(&target, &problem, &found).contains("cublaslt_blockscale from the row for M=64"));
    let spans = tables.spans(&target, &problem, 64, |_| true);
    assert_eq!((&spans[1].tokens, spans[1].answer), (&(32..=63), (Step::Padded, Some(row))));
    assert!(tables.nearest(&target, &problem.with_tokens(9)).unwrap().to_string().contains("M is 64, not 9"));

    let layered = Tables::built_in().with(&[&file], false)?.with_tables([]);
    assert!(layered.rows().count() > 1 && Tables::load(&[file])?.rows().count() > 1);
    let strict = cpu().with_settings(Settings { strict: true, ..layered.into() });
    assert!(matches!(strict.plan_gemm(&GemmSpec::tuned(GEMM)), Err(Error::Untuned(_))));
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn foreign_memory_and_streams_are_wrapped() {
    // SAFETY: no work is given them.
    let (mem, mem_mut, stream) = unsafe { (foreign::mem(1, 256, 8), foreign::mem_mut(1, 512, 4), foreign::stream(7)) };
    assert_eq!((mem.place(), mem.address(), mem_mut.as_mem().len()), (parse_place("cuda:1").unwrap(), 256, 4));
    assert_eq!(stream.handle(), 7);
}
