"""Code that runs in verifiers' virtual environments, where Pentagym cannot be imported."""
