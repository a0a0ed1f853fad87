//! The lines in which vLLM and SGLang name a file of Triton settings, whose name holds a layer's sizes.
//!
//! ```text
//! N=7168,K=2048,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json
//! E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128].json
//! ```

use super::sighting::{MOE, PLAIN, Reading, after, size};

/// `Config file not found at PATH`
pub(super) fn missing_file(message: &str) -> Option<Reading> {
    file(message, false)
}

/// `Using configuration from PATH`
pub(super) fn found_file(message: &str) -> Option<Reading> {
    file(message, true)
}

fn file(message: &str, tuned: bool) -> Option<Reading> {
    let Some(start) = ["/E=", "/N="].into_iter().filter_map(|opening| message.find(opening)).min() else {
        return Some(Reading::Unrelated);
    };
    let name = message[start..].split_once(".json")?.0.replace(' ', "");
    let (family, key) = if name.starts_with("/E=") {
        (MOE, vec![("inter_dim", size(after(&name, ",N=")?)?), ("expert", size(after(&name, "/E=")?)?)])
    } else if name.ends_with("dtype=fp8_w8a8,block_shape=[128,128]") {
        (PLAIN, vec![("N", size(after(&name, "/N=")?)?), ("K", size(after(&name, ",K=")?)?)])
    } else {
        let name = name[1..].escape_debug();
        return Some(Reading::Foreign(format!("`{name}.json` is for a GEMM that is not FP8 in 128x128 blocks")));
    };
    Some(Reading::of(family, key, tuned))
}
