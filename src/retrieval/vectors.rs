//! Vectors at one byte a dimension. A cosine moves by about 0.001, and a scan reads a quarter as much.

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

    pub fn bytes(&self) -> usize {
        self.values.len() + size_of_val(&self.scales[..])
    }
}

/// Integer sums may be reordered, so the compiler vectorises this on x86 and Arm alike.
fn dot(a: &[i8], b: &[i8]) -> i32 {
    a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum()
}
