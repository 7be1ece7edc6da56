//! Vectors at one byte a dimension. A cosine moves by about 0.001, and a scan reads a quarter as much.

use candle_core::{Device, Tensor};

/// Rows compared with all the others in one matrix product.
const BLOCK_ROWS: usize = 256;

/// A vector scaled so that its largest component is 127.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Vector {
    pub scale: f32,
    pub values: Box<[i8]>,
}

impl Vector {
    pub fn quantise(vector: &[f32]) -> Self {
        let scale = vector.iter().fold(f32::MIN_POSITIVE, |largest, x| x.abs().max(largest)) / 127.0;
        Self { scale, values: vector.iter().map(|x| (x / scale).round() as i8).collect() }
    }
}

/// Vectors of one length, side by side.
pub(super) struct Matrix {
    dimensions: usize,
    scales: Vec<f32>,
    values: Vec<i8>,
}

impl Matrix {
    pub fn zeros(rows: usize, dimensions: usize) -> Self {
        Self { dimensions, scales: vec![0.0; rows], values: vec![0; rows * dimensions] }
    }

    pub fn set(&mut self, row: usize, vector: &Vector) {
        self.scales[row] = vector.scale;
        self.values[row * self.dimensions..][..self.dimensions].copy_from_slice(&vector.values);
    }

    fn row(&self, row: usize) -> &[i8] {
        &self.values[row * self.dimensions..][..self.dimensions]
    }

    /// The dot product of `query` with each row.
    pub fn scan(&self, query: &Vector) -> Vec<f32> {
        let rows = self.values.chunks_exact(self.dimensions).zip(&self.scales);
        rows.map(|(row, scale)| dot(row, &query.values) as f32 * scale * query.scale).collect()
    }

    pub fn cosine(&self, a: usize, b: usize) -> f32 {
        let (a, b) = (self.row(a), self.row(b));
        dot(a, b) as f32 / (dot(a, a) as f32 * dot(b, b) as f32).sqrt().max(1.0)
    }

    /// For each of the first `rows`, the nearest other one among them and its cosine.
    pub fn nearest_rows(&self, rows: usize) -> candle_core::Result<Vec<(usize, f32)>> {
        let values = self.values[..rows * self.dimensions].iter().map(|&value| f32::from(value)).collect();
        let all = Tensor::from_vec(values, (rows, self.dimensions), &Device::Cpu)?;
        let all = all.broadcast_div(&all.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(1f32)?)?;
        let mut nearest = Vec::with_capacity(rows);
        for start in (0..rows).step_by(BLOCK_ROWS) {
            let block = all.narrow(0, start, BLOCK_ROWS.min(rows - start))?.matmul(&all.t()?)?;
            for (mut cosines, row) in block.to_vec2::<f32>()?.into_iter().zip(start..) {
                cosines[row] = -1.0;
                nearest.push(super::fusion::winner(&cosines));
            }
        }
        Ok(nearest)
    }

    pub fn bytes(&self) -> usize {
        self.values.len() + size_of_val(&self.scales[..])
    }
}

/// Integer sums may be reordered, so the compiler vectorises this on x86 and Arm alike.
fn dot(a: &[i8], b: &[i8]) -> i32 {
    a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum()
}
