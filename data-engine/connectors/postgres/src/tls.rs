//! TLS as libpq's `sslmode`, `sslrootcert`, `sslcert` and `sslkey` mean it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dice_core::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519::CN, rfc5280::ID_CE_SUBJECT_ALT_NAME};
use x509_cert::der::{Decode, Encode};

#[derive(Default)]
pub struct TlsSettings {
    mode: Option<String>,
    system_roots: bool,
    roots: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl TlsSettings {
    /// Takes a URL parameter, if it is about TLS.
    pub fn set(&mut self, key: &str, value: &str, base: &Path) -> bool {
        match key {
            "sslmode" => self.mode = Some(value.to_owned()),
            "sslrootcert" if value == "system" => self.system_roots = true,
            "sslrootcert" => self.roots = Some(base.join(value)),
            "sslcert" => self.certificate = Some(base.join(value)),
            "sslkey" => self.key = Some(base.join(value)),
            _ => return false,
        }
        true
    }

    /// The driver's modes to try in turn, and the connector for them.
    pub fn build(self) -> Result<(&'static [SslMode], MakeRustlsConnect)> {
        let default_mode = if self.system_roots { "verify-full" } else { "prefer" };
        let mode = self.mode.or_else(|| std::env::var("PGSSLMODE").ok()).unwrap_or(default_mode.to_owned());
        let attempts: &[SslMode] = match mode.as_str() {
            "verify-full" => &[SslMode::Require],
            _ if self.system_roots => return Err(Error::config("sslrootcert=system needs sslmode=verify-full")),
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" => &[SslMode::Require],
            _ => {
                return Err(Error::config("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"));
            }
        };
        let or_usual = |given: Option<PathBuf>, name: &str| {
            let usual = || Some(std::env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.exists());
            given.or_else(usual).filter(|_| mode != "disable")
        };

        // Given roots, every mode checks the chain.
        let roots = match or_usual(self.roots, "root.crt") {
            _ if self.system_roots => Some(rustls_native_certs::load_native_certs().certs),
            Some(path) => Some(certificates(&path)?),
            None if mode.starts_with("verify") => {
                let error = Error::config(format!("sslmode={mode} needs a root certificate"));
                return Err(error.remedy("add sslrootcert=FILE to the URL, or sslrootcert=system"));
            }
            None => None,
        };
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::internal)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                roots,
                checks_name: mode == "verify-full",
                algorithms,
            }));
        let mut config = match (or_usual(self.certificate, "postgresql.crt"), or_usual(self.key, "postgresql.key")) {
            (None, _) => builder.with_no_client_auth(),
            (Some(_), None) => return Err(Error::config("sslcert needs sslkey")),
            (Some(chain), Some(key)) => {
                let private =
                    PrivateKeyDer::from_pem_file(&key).map_err(|error| Error::config(error).at(key.display()))?;
                builder
                    .with_client_auth_cert(certificates(&chain)?, private)
                    .map_err(|e| Error::config(e).at("sslcert"))?
            }
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok((attempts, MakeRustlsConnect::new(config)))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| Error::config(error).at(path.display()))
}

/// Accepts what libpq accepts and the web's rules do not: a self-signed certificate that is its own root,
/// and a host named only in the common name.
#[derive(Debug)]
struct Verifier {
    roots: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse(der: &CertificateDer) -> Result<x509_cert::TbsCertificate, rustls::Error> {
    Ok(Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?.tbs_certificate)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let certificate = parse(der)?;
        if roots.contains(der) {
            let seconds = |time: x509_cert::time::Time| time.to_unix_duration().as_secs();
            let validity = seconds(certificate.validity.not_before)..=seconds(certificate.validity.not_after);
            validity.contains(&now.as_secs()).then_some(()).ok_or(CertificateError::Expired)?;
        } else {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let parsed = ParsedCertificate::try_from(der)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &store, intermediates, now, self.algorithms.all)?;
        }

        if self.checks_name && certificate.extensions.iter().flatten().any(|e| e.extn_id == ID_CE_SUBJECT_ALT_NAME) {
            verify_server_name(&ParsedCertificate::try_from(der)?, host)?;
        } else if self.checks_name {
            let host = host.to_str();
            let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
            let common_name = certificate.subject.0.iter().flat_map(|part| part.0.iter()).find(|part| part.oid == CN);
            let matches =
                |name: &str| common_name.is_some_and(|cn| cn.value.value().eq_ignore_ascii_case(name.as_bytes()));
            (matches(&host) || wildcard.as_deref().is_some_and(matches))
                .then_some(())
                .ok_or(CertificateError::NotValidForName)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, der, signature, &self.algorithms)
    }

    /// Goes by the key alone, so that a version 1 certificate works where no chain is checked.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(der)?.subject_public_key_info.to_der().map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
