//! TMA's descriptions of tensors.
#![allow(unsafe_code)]

use cudarc::driver::sys::{
    self, CUtensorMapDataType as Type, CUtensorMapL2promotion as Promotion, CUtensorMapSwizzle as Swizzle,
};
use tilehone_core::Result;

use super::context::call;
use super::{Context, Pointer};

pub type TensorMap = sys::CUtensorMap;

/// TMA only moves elements, so their size is all that matters.
#[derive(Debug, Clone, Copy)]
pub enum Unit {
    Byte,
    Half,
    Word,
}

/// A tensor and the box that one copy moves, innermost axis first. Loads fill zeros outside it, and stores clip.
#[derive(Debug, Clone, Copy)]
pub struct TensorView<'a> {
    pub address: Pointer<'a>,
    pub element: Unit,
    pub sizes: &'a [usize],
    /// Bytes per step of each axis but the first; multiples of 16.
    pub strides: &'a [usize],
    pub box_sizes: &'a [usize],
    /// The swizzle's width in bytes, 64 or 128; any other value means none.
    pub swizzle: usize,
    /// Whether a miss in L2 fetches 256 bytes rather than 128.
    pub wide_fetch: bool,
}

impl TensorView<'_> {
    pub fn encode(&self, context: &Context) -> Result<TensorMap> {
        fn padded<T>(values: &[usize], convert: fn(usize) -> T) -> [T; 5] {
            std::array::from_fn(|i| convert(values.get(i).copied().unwrap_or(1)))
        }
        let element = match self.element {
            Unit::Byte => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            Unit::Half => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            Unit::Word => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        };
        let swizzle = match self.swizzle {
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        let promotion = if self.wide_fetch {
            Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B
        } else {
            Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B
        };
        let mut map = TensorMap { opaque: [0; 16] };
        let _current = context.enter()?;
        // SAFETY: each array has the five entries of the highest rank, and the driver does not touch the tensor.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                &mut map,
                element,
                self.sizes.len() as u32,
                self.address.covering(1) as *mut _,
                padded(self.sizes, |size| size as u64).as_ptr(),
                padded(self.strides, |stride| stride as u64).as_ptr(),
                padded(self.box_sizes, |size| size as u32).as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(map)
    }
}
