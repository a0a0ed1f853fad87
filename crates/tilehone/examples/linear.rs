//! One FP8 linear layer, on the GPU if there is one: `cargo run -p tilehone --example linear`.

use half::bf16;
use tilehone::{
    Device, Dtype, GemmArgs, GemmInput, GemmProblem, GemmSpec, QuantScheme, QuantizeArgs, QuantizeSpec, Stream,
    WeightLayout,
};

fn main() -> tilehone::Result<()> {
    tilehone::log_to_stderr()?;
    let device = Device::detect()?;
    let stream = Stream::DEFAULT;
    let (m, n, k) = (4, 256, 512);
    let problem = GemmProblem { m, n, k, layout: WeightLayout::Plain };

    // Once per layer: quantise the weights (an FP8 checkpoint comes that way) and pack them.
    let weights = device.upload(bytemuck::cast_slice(&vec![0.5_f32; n * k]))?;
    let blocks = QuantizeSpec { scheme: QuantScheme::Fp8Blocks, dtype: Dtype::F32, rows: n, columns: k };
    let (mut codes, mut w_scale) = (device.alloc(blocks.code_bytes())?, device.alloc(blocks.scale_bytes())?);
    let args = QuantizeArgs { x: weights.mem(), codes: codes.mem_mut(), scales: w_scale.mem_mut() };
    device.quantize(stream, &blocks, args)?;
    let mut w = device.alloc(n * problem.padded_k())?;
    device.pack_linear(stream, n, k, codes.mem(), w.mem_mut())?;

    // Once per token count: look up, compile and size the workspace.
    let input = GemmInput::Values(Dtype::Bf16);
    let plan = device.plan_gemm(&GemmSpec { problem, input, out: Dtype::Bf16, bias: None, constant_weights: true })?;
    let mut workspace = device.alloc(plan.workspace_bytes())?;

    // Every call.
    let x = device.upload(bytemuck::cast_slice(&vec![bf16::ONE; m * k]))?;
    let mut out = device.alloc(m * n * Dtype::Bf16.bytes())?;
    let args = GemmArgs {
        x: x.mem(),
        x_scale: None,
        w: w.mem(),
        w_scale: w_scale.mem(),
        bias: None,
        out: out.mem_mut(),
        workspace: workspace.mem_mut(),
    };
    plan.run(stream, args)?;

    let mut result = vec![bf16::ZERO; m * n];
    device.download(out.mem(), bytemuck::cast_slice_mut(&mut result))?;
    assert!(result.iter().all(|value| value.to_f32() == 256.0));
    println!("{problem:?} ran on {} with {} ({})", device.place(), plan.choice().kernel, plan.choice().step);
    Ok(())
}
