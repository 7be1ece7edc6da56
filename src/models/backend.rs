//! The process's one llama.cpp backend, and its log: silent, with errors kept for our own messages.

use std::ffi::{CStr, c_char, c_void};
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::{env, ptr};

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_sys_2 as sys;

/// A failure logs its cause first and then a line for each caller, so one line is not enough.
const ERROR_LINES_KEPT: usize = 4;

static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static VERBOSE: LazyLock<bool> = LazyLock::new(|| env::var_os("SHORTLIST_DEBUG").is_some_and(|v| v == "1"));

/// Starts llama.cpp on first use. Its log reaches stderr only with `SHORTLIST_DEBUG=1`.
pub fn backend() -> &'static LlamaBackend {
    static BACKEND: OnceLock<LlamaBackend> = OnceLock::new();
    BACKEND.get_or_init(|| {
        // SAFETY: `log` lives for ever, may run on any thread, and ignores its user data.
        unsafe { sys::llama_log_set(Some(log), ptr::null_mut()) };
        LlamaBackend::init().expect("only this function starts the backend")
    })
}

/// The last errors that llama.cpp logged since the previous call, on one line.
pub fn last_llama_error() -> Option<String> {
    let lines = std::mem::take(&mut *ERRORS.lock().unwrap_or_else(PoisonError::into_inner));
    (!lines.is_empty()).then(|| lines.join("; "))
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a terminated string that outlives the call.
    let text = unsafe { CStr::from_ptr(text) };
    if *VERBOSE {
        // A closed stderr must not panic inside a C callback.
        let _ = io::stderr().write_all(text.to_bytes());
    }
    if level == sys::GGML_LOG_LEVEL_ERROR {
        let mut lines = ERRORS.lock().unwrap_or_else(PoisonError::into_inner);
        lines.push(text.to_string_lossy().trim().to_owned());
        if lines.len() > ERROR_LINES_KEPT {
            lines.remove(0);
        }
    }
}
