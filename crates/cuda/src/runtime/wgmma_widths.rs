//! Writes the `wgmma` wrappers, one per width: inline PTX must name every accumulator.

/// The header that defines `Wgmma<N>`.
pub fn header() -> String {
    let widths = [8, 16, 24, 32, 48, 56, 64, 80, 96, 112, 128, 160];
    let structs = widths.map(|width| {
        let forms = [
            wrapper("e4m3", width, false),
            wrapper("e4m3", width, true),
            wrapper("bf16", width, false),
            wrapper("bf16", width, true),
            wrapper("f16", width, false),
            wrapper("f16", width, true),
        ];
        format!("template <> struct Wgmma<{width}> {{\n{}}};\n", forms.concat())
    });
    format!("#pragma once\ntemplate <int N> struct Wgmma;\n{}", structs.concat())
}

fn wrapper(element: &str, width: usize, a_in_registers: bool) -> String {
    let count = width / 2;
    let list = |range: std::ops::Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(",");
    let operands = |range| list(range, |i| format!("%{i}"));
    let (a_type, a, a_inputs) = if a_in_registers {
        ("const u32*", format!("{{{}}}", operands(count + 2..count + 6)), list(0..4, |i| format!("\"r\"(a[{i}])")))
    } else {
        ("u64", format!("%{}", count + 2), "\"l\"(a)".into())
    };
    // The 16-bit forms also ask whether each operand in shared memory is transposed.
    let (k, transposed) =
        if element == "e4m3" { (32, "") } else { (16, if a_in_registers { ", 0" } else { ", 0, 0" }) };
    format!(
        "static INLINE void {element}(float* d, {a_type} a, u64 b, int add) {{ asm volatile(\"{{.reg .pred p; \
         setp.ne.b32 p, %{count}, 0; wgmma.mma_async.sync.aligned.m64n{width}k{k}.f32.{element}.{element} \
         {{{}}}, {a}, %{}, p, 1, 1{transposed};}}\" : {} : \"r\"(add), \"l\"(b), {a_inputs}); }}\n",
        operands(0..count),
        count + 1,
        list(0..count, |i| format!("\"+f\"(d[{i}])")),
    )
}
