"""Points each real agent at the model stub. Nothing here touches its permission settings."""

import json

KEY = "sk-stub-0123456789abcdef"


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def claude(user, url):
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
        "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
        "CLAUDECODE": "1",  # As when the tests are run from inside Claude Code.
    }


def codex(user, url):
    settings = f"""
        model = "gpt-5.5"
        model_provider = "stub"
        check_for_update_on_startup = false
        cli_auth_credentials_store = "file"
        web_search = "disabled"
        analytics.enabled = false
        feedback.enabled = false
        tools.update_plan.enabled = true
        otel.metrics_exporter = "none"
        features = {{ plugins = false, remote_plugin = false, apps = false }}
        [model_providers.stub]
        name = "stub"
        base_url = "{url}/v1"
        env_key = "STUB_KEY"
        wire_api = "responses"
        request_max_retries = 0
        stream_max_retries = 0
    """
    _write(user / ".codex/config.toml", settings)
    return {"STUB_KEY": KEY, "NO_BROWSER": "1"}


def gemini(user, url):
    settings = {
        "general": {
            "enableAutoUpdate": False,
            "enableAutoUpdateNotification": False,
            "maxAttempts": 1,
        },
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "model": {"name": "gemini-2.5-flash"},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }
    _write(user / ".gemini/settings.json", settings)
    return {
        "GEMINI_API_KEY": KEY,
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_FORCE_FILE_STORAGE": "true",
    }


def opencode(user, url):
    model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
    model |= {"cost": {"input": 1000, "output": 1000}, "limit": {"context": 99999, "output": 999}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "models": {"stub": model, "other": model},
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
    }
    settings = {"model": "stub/stub", "enabled_providers": ["stub"], "share": "disabled"}
    _write(user / ".config/opencode/opencode.json", settings | {"provider": {"stub": provider}})
    return {
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "npm_config_offline": "true",
        "npm_config_registry": url,
    }


SETUPS = {"claude": claude, "codex": codex, "gemini": gemini, "opencode": opencode}
