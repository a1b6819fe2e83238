"""Reinforcement learning for language models in JAX, after the MiMo-V2.6 report.

The names below, `mimo_jax.optim` and `pallas_kernels` are the public interface (docs/commands.md).
"""

import importlib
from typing import Any

# Loaded on first use, so that importing the package does not import JAX.
_HOMES = {
    "UserError": "errors",
    "InfrastructureError": "errors",
    "Environment": "envs.base",
    "Episode": "envs.base",
    "Solution": "envs.base",
    "Verdict": "envs.base",
    "Tool": "agents.tools",
    "ToolError": "agents.tools",
    "tool": "agents.tools",
    "ToolCall": "data.tool_calls",
    "Harness": "agents.harness",
    "Sandbox": "sandbox.base",
    "SandboxSpec": "sandbox.base:Spec",
    "Judge": "judges.base",
    "Candidate": "judges.base",
    "Criterion": "judges.base",
    "default_config": "config.files",
    "read_config": "config.files",
    "load_config": "config.files",
    "workdir_config": "training.reopening",
    "connect": "cluster.start",
    "train": "training.recipe",
    "StopTraining": "training.callbacks",
    "open_run": "training.own_loop",
    "Run": "training.own_loop",
    "Groups": "rollout.groups",
    "dry_run": "training.preflight",
    "Ablation": "ablation.design",
    "Claim": "ablation.design",
    "Tuned": "ablation.design",
    "ablate": "ablation.runner",
    "plan": "training.planning.plan",
    "load_model": "inference",
    "Model": "inference",
    "sample": "inference",
    "score": "inference",
    "evaluate": "inference",
    "export": "inference",
    "serve": "serving.start",
    "write_report": "report.html",
    "compare": "report.comparison",
    "read_metrics": "report.metrics",
    "read_rollouts": "report.rollouts",
    "Workbench": "tasks.workbench",
    "SandboxConfig": "sandbox.load",
    "Limits": "sandbox.base",
    "JudgeConfig": "judges.config",
    "EndpointConfig": "agents.client",
    "check_tasks": "tasks.check",
    "build_from_commits": "tasks.from_git",
    "build_by_removal": "tasks.from_removal",
    "build_from_requests": "tasks.build",
    "extend_tasks": "tasks.build",
    "build_workspaces": "tasks.build",
    "generate_tasks": "tasks.generate",
    "clean_repository": "tasks.clean",
    "clean_tasks": "tasks.clean",
    "probe_tasks": "tasks.probe",
    "scan_rollouts": "tasks.scan",
    "build_rubrics": "tasks.rubrics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mimo_jax' has no attribute {name!r}")
    module, _, own_name = _HOMES[name].partition(":")
    return getattr(importlib.import_module(f"mimo_jax.{module}"), own_name or name)
