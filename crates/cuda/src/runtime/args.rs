//! A kernel's arguments: their bytes, and the assertions with which the kernel's own struct is held to them.

use std::fmt::{Debug, Write};

use tilehone_core::Dtype;

/// The most bytes of arguments that a kernel takes, besides its tensor maps.
const MOST_BYTES: usize = 256;

/// Something that a kernel's arguments can hold.
pub trait Field {
    /// Appends the value, at its natural alignment.
    fn write(&self, to: &mut Bytes);

    /// Appends the field called `name` to a description of the arguments.
    fn declare(name: &str, to: &mut Declaration);
}

/// The arguments of one launch.
#[repr(C, align(8))]
pub struct Bytes {
    bytes: [u8; MOST_BYTES],
    len: usize,
}

impl Bytes {
    pub(super) fn of(args: &impl Field) -> Self {
        let mut bytes = Self { bytes: [0; MOST_BYTES], len: 0 };
        args.write(&mut bytes);
        bytes
    }

    fn push<const N: usize>(&mut self, value: [u8; N]) {
        self.len = self.len.next_multiple_of(N) + N;
        self.bytes[self.len - N..self.len].copy_from_slice(&value);
    }
}

/// What a kernel is told of its arguments.
#[derive(Default)]
pub struct Declaration {
    /// The enums that the fields use, which go before the kernel's text.
    pub enums: String,
    /// The offset and size of each field of its `Args`, which go after it.
    assertions: String,
    len: usize,
}

impl Declaration {
    pub fn field(&mut self, name: &str, bytes: usize) {
        let at = self.len.next_multiple_of(bytes);
        let _ = writeln!(self.assertions, "HOST_FIELD({name}, {at}, {bytes});");
        self.len = at + bytes;
    }

    pub(super) fn assertions(&self) -> String {
        let size = self.len.next_multiple_of(8);
        format!(
            "{}static_assert(sizeof(Args) == {size}, \"Args has more fields than the host gives\");\n",
            self.assertions
        )
    }
}

/// The C++ twin of a Rust enum whose `variants` are given in order. `GroupScales` becomes `{prefix}GROUP_SCALES`.
pub fn declare_enum(head: &str, prefix: &str, variants: &[impl Debug]) -> String {
    let shout = |variant| {
        let words = |(at, letter): (usize, char)| [(at > 0 && letter.is_uppercase()).then_some('_'), Some(letter)];
        let name: String = format!("{variant:?}").char_indices().flat_map(words).flatten().collect();
        format!("{prefix}{}", name.to_uppercase())
    };
    format!("enum {head} {{ {} }};\n", variants.iter().map(shout).collect::<Vec<_>>().join(", "))
}

/// Makes a [`Field`] of each type, by way of the number that the kernel sees.
macro_rules! scalars {
    ($($type:ty as $number:ty: $convert:expr;)*) => {$(
        impl Field for $type {
            fn write(&self, to: &mut Bytes) {
                let convert: fn($type) -> $number = $convert;
                to.push(convert(*self).to_ne_bytes());
            }

            fn declare(name: &str, to: &mut Declaration) {
                to.field(name, size_of::<$number>());
            }
        }
    )*};
}

scalars! {
    u8 as u8: |value| value;
    u32 as u32: |value| value;
    u64 as u64: |value| value;
    f32 as f32: |value| value;
    bool as u8: u8::from;
    usize as u32: |size| u32::try_from(size).expect("the operators' limits keep every size within 32 bits");
    Dtype as u32: |dtype| dtype as u32;
}

/// Declares the twin of a kernel's struct. The fields of one that is nested in another count as that one's own, as
/// with a C++ base, unless it names the member that it is with `in`.
macro_rules! kernel_struct {
    ($($(#[$doc:meta])* $vis:vis struct $name:ident $(<$life:lifetime>)? $(in $member:ident)? {
        $($field:ident: $type:ty),* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        $vis struct $name $(<$life>)? { $(pub $field: $type),* }

        impl $(<$life>)? $crate::runtime::args::Field for $name $(<$life>)? {
            fn write(&self, to: &mut $crate::runtime::args::Bytes) {
                $($crate::runtime::args::Field::write(&self.$field, to);)*
            }

            fn declare(_: &str, to: &mut $crate::runtime::args::Declaration) {
                let path = concat!($(stringify!($member), ".")?);
                $(<$type as $crate::runtime::args::Field>::declare(&[path, stringify!($field)].concat(), to);)*
            }
        }
    )*};
}
pub(crate) use kernel_struct;

/// Declares an enum for a kernel's arguments. The kernel gets its C++ twin from here.
macro_rules! kernel_enum {
    ($(#[$doc:meta])* $vis:vis enum $name:ident: $number:ty { $($variant:ident),* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        $vis enum $name { $($variant),* }

        impl $crate::runtime::args::Field for $name {
            fn write(&self, to: &mut $crate::runtime::args::Bytes) {
                (*self as $number).write(to);
            }

            fn declare(name: &str, to: &mut $crate::runtime::args::Declaration) {
                let head = concat!(stringify!($name), " : ", stringify!($number));
                to.enums += &$crate::runtime::args::declare_enum(head, "", &[$(Self::$variant),*]);
                <$number>::declare(name, to);
            }
        }
    };
}
pub(crate) use kernel_enum;
