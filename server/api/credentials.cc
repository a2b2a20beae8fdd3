#include "server/api/credentials.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "loaders/key_file.h"
#include "server/api/address.h"

namespace lockstep {
namespace {

std::array<unsigned char, SHA256_DIGEST_LENGTH> Digest(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

absl::Status TlsError(const char* flag, const char* expected) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return Invalid("%s: expected %s (OpenSSL: %s)", flag, expected,
                 reason != nullptr ? reason : "no reason given");
}

absl::StatusOr<TlsIdentity> ReadIdentity(const ServerOptions& options) {
  if (options.tls_cert_file.empty() || options.tls_key_file.empty()) {
    return Invalid("TLS needs both --tls-cert-file and --tls-key-file");
  }
  const auto certificates = ReadPemFile(options.tls_cert_file);
  const auto private_key = ReadPemFile(options.tls_key_file);
  LS_RETURN_IF_ERROR(WithContext(certificates.status(), "--tls-cert-file"));
  LS_RETURN_IF_ERROR(WithContext(private_key.status(), "--tls-key-file"));

  TlsIdentity tls{*certificates, *private_key, {SSL_CTX_new(TLS_server_method()), SSL_CTX_free}};
  SSL_CTX* context = tls.context.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // Or an encrypted key would make OpenSSL ask on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(context, options.tls_cert_file.c_str()) != 1) {
    return TlsError("--tls-cert-file", "a certificate chain");
  }
  if (SSL_CTX_use_PrivateKey_file(context, options.tls_key_file.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return TlsError("--tls-key-file", "the certificate's private key, with no passphrase");
  }
  return tls;
}

absl::StatusOr<std::optional<BearerKey>> ReadKey(const std::string& path, const char* flag) {
  if (path.empty()) return std::nullopt;
  const absl::StatusOr<std::string> key = ReadKeyFile(path);
  // The path is not shown, since it may be the key itself, given by mistake.
  if (absl::IsNotFound(key.status())) return Invalid("%s: no such file", flag);
  LS_RETURN_IF_ERROR(WithContext(key.status(), flag));
  return BearerKey(*key);
}

}  // namespace

BearerKey::BearerKey(std::string_view key) : digest_(Digest(key)) {}

bool BearerKey::Admits(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(value, kScheme)) return false;
  const absl::string_view shown = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  return CRYPTO_memcmp(Digest({shown.data(), shown.size()}).data(), digest_.data(),
                       digest_.size()) == 0;
}

absl::StatusOr<Credentials> Credentials::Read(const ServerOptions& options) {
  Credentials credentials;
  if (!options.tls_cert_file.empty() || !options.tls_key_file.empty()) {
    LS_ASSIGN_OR_RETURN(credentials.tls, ReadIdentity(options));
  }
  LS_ASSIGN_OR_RETURN(credentials.api_key, ReadKey(options.api_key_file, "--api-key-file"));
  LS_ASSIGN_OR_RETURN(credentials.admin_key, ReadKey(options.admin_key_file, "--admin-key-file"));
  return credentials;
}

absl::Status MissingKey(const char* name) {
  return absl::UnauthenticatedError(
      absl::StrCat("this server needs its ", name, ", as \"authorization: Bearer KEY\""));
}

absl::Status ControlPermission(const ServerOptions& options) {
  if (!options.control) {
    return absl::FailedPreconditionError(
        "Control is off; start the daemon with --enable-rl or --dynamic-load-weight");
  }
  if (!options.admin_key_file.empty() || options.allow_open_control || IsLoopback(options.host)) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      "Control is off, since --host is not loopback; start the daemon with --admin-key-file, or "
      "with --allow-control-without-admin-key");
}

}  // namespace lockstep
