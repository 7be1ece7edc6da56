//! Tokens, as indices into the model's vocabulary.

pub type Token = u32;

pub fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
