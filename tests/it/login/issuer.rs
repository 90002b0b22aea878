//! An OAuth issuer that allows one use of each refresh token, and the MCP server that it guards.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::harness::{Value, json};

type Form = HashMap<String, String>;

pub struct Issuer {
    pub port: u16,
    books: Arc<Mutex<Books>>,
    _running: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Books {
    base: String,
    pub hides_pkce: bool,
    /// The `iss` of its redirects, if not its own.
    pub poses_as: Option<String>,
    pub registrations: u32,
    pub refreshes: u32,
    pub authorization: Form,
    /// Only the tokens of this number are good.
    pub serial: u32,
    pub access_expired: bool,
    pub revoked: bool,
    /// It says that its tokens last this long, and goes on taking them.
    pub expires_in: Option<&'static str>,
    pub is_down: bool,
    /// It takes this secret only in the form, though its metadata suggests the header.
    pub client_secret: Option<&'static str>,
    pub calls_need_scope: Option<&'static str>,
}

impl Issuer {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let books = Arc::new(Mutex::new(Books { base: format!("http://127.0.0.1:{port}"), ..Books::default() }));
        let ((running, stopped), shared) = (oneshot::channel(), books.clone());
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept(listener, shared));
            runtime.block_on(stopped).ok();
        });
        Self { port, books, _running: running }
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    pub fn entry(&self, settings: &str) -> String {
        format!("[servers.api]\nurl = \"http://127.0.0.1:{}/mcp\"\n{settings}\n", self.port)
    }
}

async fn accept(listener: std::net::TcpListener, books: Arc<Mutex<Books>>) {
    let listener = TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let books = books.clone();
        let service = service_fn(move |request| serve(request, books.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn serve(request: Request<Incoming>, books: Arc<Mutex<Books>>) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let form = |text: &[u8]| url::form_urlencoded::parse(text).into_owned().collect::<Form>();
    let document = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    let mut books = books.lock();
    let base = books.base.clone();
    Ok(match head.uri.path() {
        "/resource" => respond(200, json!({"resource": base, "authorization_servers": [base]})),
        "/.well-known/oauth-authorization-server" => respond(200, books.metadata()),
        "/register" => {
            books.registrations += 1;
            respond(201, json!({"client_id": "made-up", "redirect_uris": document["redirect_uris"]}))
        }
        "/authorize" => books.authorize(form(head.uri.query().unwrap().as_bytes())),
        "/token" => books.issue(&form(&body)),
        "/mcp" => books.guard(head.headers.get("authorization").map(|value| value.to_str().unwrap()), &document),
        _ => respond(404, json!({})),
    })
}

fn respond(status: u16, body: Value) -> Response<String> {
    Response::builder().status(status).header("content-type", "application/json").body(body.to_string()).unwrap()
}

impl Books {
    fn metadata(&self) -> Value {
        let at = |path| format!("{}/{path}", self.base);
        json!({
            "issuer": self.base,
            "authorization_endpoint": at("authorize"),
            "token_endpoint": at("token"),
            "registration_endpoint": at("register"),
            "code_challenge_methods_supported": (!self.hides_pkce).then_some(["S256"]),
        })
    }

    fn authorize(&mut self, form: Form) -> Response<String> {
        let issuer = self.poses_as.as_ref().unwrap_or(&self.base);
        let answer = [("code", "the-code"), ("state", &form["state"]), ("iss", issuer)];
        let location = url::Url::parse_with_params(&form["redirect_uri"], answer).unwrap();
        self.authorization = form;
        Response::builder().status(302).body(location.into()).unwrap()
    }

    fn issue(&mut self, form: &Form) -> Response<String> {
        if self.is_down {
            return respond(503, json!({}));
        }
        if self.client_secret != form.get("client_secret").map(String::as_str) {
            return respond(401, json!({"error": "invalid_client"}));
        }
        let is_proven = match form.get("refresh_token") {
            _ if form["grant_type"] == "client_credentials" => form["scope"] == "read",
            Some(token) => {
                self.refreshes += 1;
                !self.revoked && *token == format!("refresh-secret-{}", self.serial)
            }
            None => {
                URL_SAFE_NO_PAD.encode(Sha256::digest(&form["code_verifier"])) == self.authorization["code_challenge"]
            }
        };
        if !is_proven || form["resource"] != self.base {
            return respond(400, json!({"error": "invalid_grant"}));
        }
        (self.serial, self.access_expired) = (self.serial + 1, false);
        let [access, refresh] = ["access", "refresh"].map(|kind| format!("{kind}-secret-{}", self.serial));
        respond(200, json!({"access_token": access, "refresh_token": refresh, "expires_in": self.expires_in}))
    }

    fn guard(&self, authorization: Option<&str>, request: &Value) -> Response<String> {
        let refuse = |status, why: String| {
            let challenge = format!("Bearer resource_metadata=\"{}/resource\", {why}", self.base);
            Response::builder().status(status).header("www-authenticate", challenge).body(String::new()).unwrap()
        };
        if self.access_expired || authorization != Some(&format!("Bearer access-secret-{}", self.serial)) {
            return refuse(401, "scope=\"read\"".into());
        }
        let mut result = match request["method"].as_str().unwrap_or_default() {
            "server/discover" => json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}),
            "tools/list" => json!({"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]}),
            _ => match self.calls_need_scope.filter(|scope| !self.authorization["scope"].contains(scope)) {
                Some(scope) => return refuse(403, format!("error=\"insufficient_scope\", scope=\"{scope}\"")),
                None => json!({"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}),
            },
        };
        result["resultType"] = "complete".into();
        respond(200, json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
    }
}
