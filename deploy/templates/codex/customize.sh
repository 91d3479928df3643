npm install --global @openai/codex@0.177.3
