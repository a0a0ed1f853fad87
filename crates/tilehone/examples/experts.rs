//! INT4 experts behind a router, on the GPU if there is one: `cargo run -p tilehone --example experts`.

use half::bf16;
use tilehone::layers::{Experts, Format, Moe, Routing, Score};
use tilehone::{Device, Dtype, Mem, MoeArgs, Stream};

fn main() -> tilehone::Result<()> {
    let (device, stream) = (Device::detect()?, Stream::DEFAULT);
    let (tokens, experts, hidden, inter) = (4, 8, 256, 128);

    // Once per layer: pack the checkpoint's tensors. Here every code is 9, so every weight is one scale.
    let format = Format::Int4(32, Dtype::Bf16);
    let matrices = |rows, columns| -> tilehone::Result<_> {
        let (codes, scales) = format.bytes(experts * rows, columns)?;
        let scales = vec![bf16::from_f32(0.125); scales / 2];
        Ok((device.upload(&vec![0x99; codes])?, device.upload(bytemuck::cast_slice(&scales))?))
    };
    let ((w1, w1_scale), (w2, w2_scale)) = (matrices(2 * inter, hidden)?, matrices(hidden, inter)?);
    let stored = Experts::new(format, [experts, hidden, inter], w1.mem(), w2.mem())?;
    let packed = device.pack(stream, &stored.scales(w1_scale.mem(), w2_scale.mem()))?;

    // Once per token count: look up, compile and size the workspace.
    let routing = Routing::new(Score::Softmax, experts, 2, Dtype::F32);
    let plan = device.plan_experts(&Moe::routed(&packed, tokens, &routing))?;
    let mut workspace = device.alloc(plan.workspace_bytes())?;

    // Every call.
    let x = device.upload(bytemuck::cast_slice(&vec![bf16::ONE; tokens * hidden]))?;
    let logits = device.upload(bytemuck::cast_slice(&vec![0.0_f32; tokens * experts]))?;
    let mut out = device.alloc(tokens * hidden * Dtype::Bf16.bytes())?;
    let args = MoeArgs {
        x: x.mem(),
        weights: packed.mem(),
        topk_weight: Mem::Host(&[]),
        topk_ids: logits.mem(),
        filter: None,
        out: out.mem_mut(),
        workspace: workspace.mem_mut(),
    };
    plan.run(stream, args)?;

    // Gate and up are both 32, and the down matrix adds an eighth of each of their 128 products.
    let mut result = vec![bf16::ZERO; tokens * hidden];
    device.download(out.mem(), bytemuck::cast_slice_mut(&mut result))?;
    assert!(result.iter().all(|value| value.to_f32() == 16384.0));
    println!("the experts ran on {} with {}", device.place(), plan.choice().kernel);
    Ok(())
}
