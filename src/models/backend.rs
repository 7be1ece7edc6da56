//! The process's one llama.cpp backend. Its log goes to ours at debug level, and its last errors are kept.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, OnceLock};
use std::{mem, ptr};

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_sys_2 as sys;
use tracing::{debug, error};

use crate::base::log::LLAMA;
use crate::base::sync::lock;

/// A failure logs its cause first and then a line for each caller, so one line is not enough.
const ERROR_LINES_KEPT: usize = 4;

static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// llama.cpp logs some lines in several parts.
static UNFINISHED_LINE: Mutex<String> = Mutex::new(String::new());

/// Starts llama.cpp on first use.
pub fn backend() -> &'static LlamaBackend {
    static BACKEND: OnceLock<LlamaBackend> = OnceLock::new();
    BACKEND.get_or_init(|| {
        // SAFETY: `log` lives for ever, may run on any thread, and ignores its user data.
        unsafe { sys::llama_log_set(Some(log), ptr::null_mut()) };
        // SAFETY: so does `report_abort`.
        unsafe { sys::ggml_set_abort_callback(Some(report_abort)) };
        LlamaBackend::init().expect("only this function starts the backend")
    })
}

/// The last errors that llama.cpp logged since the previous call, on one line.
pub fn last_llama_error() -> Option<String> {
    let lines = mem::take(&mut *lock(&ERRORS));
    (!lines.is_empty()).then(|| lines.join("; "))
}

/// llama.cpp ends the process after this. Its own message may be just "CUDA error", with the cause logged before.
unsafe extern "C" fn report_abort(message: *const c_char) {
    // SAFETY: llama.cpp passes a terminated string that outlives the call.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    let cause = last_llama_error().map(|cause| format!("{cause}; ")).unwrap_or_default();
    error!("llama.cpp cannot go on: {cause}{message}");
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a terminated string that outlives the call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let mut line = lock(&UNFINISHED_LINE);
    line.push_str(&text);
    if line.ends_with('\n') {
        mem::take(&mut *line).lines().for_each(|line| debug!(target: LLAMA, "{line}"));
    }
    if level == sys::GGML_LOG_LEVEL_ERROR {
        let mut lines = lock(&ERRORS);
        lines.push(text.trim().to_owned());
        if lines.len() > ERROR_LINES_KEPT {
            lines.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// It runs itself again as a child, which fails as llama.cpp's `ggml_cuda_error` does.
    #[test]
    fn an_abort_names_the_cause_that_was_logged_before_it() {
        const CHILD: &str = "SHORTLIST_TEST_ABORT";
        if std::env::var_os(CHILD).is_some() {
            crate::base::log::init();
            backend();
            // SAFETY: the strings are terminated and hold no format, and the limit outlives its call.
            unsafe {
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                log(sys::GGML_LOG_LEVEL_ERROR, c"CUDA error: out of memory\n".as_ptr(), ptr::null_mut());
                sys::ggml_abort(c"ggml-cuda.cu".as_ptr(), 109, c"CUDA error".as_ptr());
            }
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--nocapture", "an_abort_names_the_cause"]).env(CHILD, "1").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains("out of memory; ggml-cuda.cu:109: CUDA error"), "{output:?}");
    }
}
