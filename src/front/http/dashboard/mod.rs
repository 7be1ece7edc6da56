//! The dashboard's files, which are part of the binary and load nothing from elsewhere.

use axum::http::header;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Path, content type and content.
const ASSETS: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard.css")),
    ("/dashboard.js", SCRIPT, include_str!("dashboard.js")),
    ("/api.js", SCRIPT, include_str!("api.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/figures.js", SCRIPT, include_str!("figures.js")),
    ("/trial.js", SCRIPT, include_str!("trial.js")),
];
/// The scripts set only text. This policy has the browser refuse anything else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn is_asset(path: &str) -> bool {
    ASSETS.iter().any(|(asset, ..)| *asset == path)
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> axum::Router<S> {
    ASSETS.into_iter().fold(axum::Router::new(), |routes, (path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, content)))
    })
}
