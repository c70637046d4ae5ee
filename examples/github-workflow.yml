# Fails a pull request that slows training, and says why in a comment.
# Copy it to .github/workflows/recbench.yml, and change the three places that are marked "Yours".
name: Training speed

# Never pull_request_target, which would run a fork's code with your secrets and the right to write.
on: pull_request

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  # It runs the pull request's code, so it may only read.
  gate:
    runs-on: ubuntu-latest # Yours: a quiet machine decides sooner.
    permissions:
      contents: read
    env:
      EXPERIMENT: speed # Yours: the name of a file in experiments/, without .yaml.
      # A store of the job's own, so that the latest study in it is this one.
      MLFLOW_TRACKING_URI: sqlite:///${{ github.workspace }}/mlruns/mlflow.db
    steps:
      # This is the pull request merged into its base, which is the first parent.
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --requirement requirements.txt # Yours: it has to bring recbench too.

      - name: Run in turns with the base
        id: run
        timeout-minutes: 60
        run: recbench run "$EXPERIMENT" --against 'HEAD^1' --until-decided --fail-on-regression

      - name: Write the verdicts
        id: write
        if: ${{ !cancelled() }}
        env:
          OUTCOME: ${{ steps.run.outcome }}
        run: |
          mkdir -p "$RUNNER_TEMP/recbench"
          verdicts="$RUNNER_TEMP/recbench/verdicts.md"
          # Their status adds nothing to that of the step before.
          recbench compare "$EXPERIMENT" --markdown --fail-on-regression >"$verdicts" || true
          recbench compare "$EXPERIMENT" --html "$RUNNER_TEMP/recbench/report.html" >/dev/null || true
          [[ -s "$verdicts" ]] || echo "### There are no verdicts on the training's speed" >"$verdicts"
          job="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
          printf '\nThe check ended in **%s**. Its log and the report are [with the job](%s).\n' \
            "${OUTCOME/skipped/failure}" "$job" >>"$verdicts"
          cat "$verdicts" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: recbench
          path: ${{ runner.temp }}/recbench
          overwrite: true

  # It may write, so it runs nothing of the pull request's, and takes the verdicts only as text.
  # A fork's pull request gets no token that can comment. Its verdicts are in the summary of the job above.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: recbench
      - name: Post the verdicts, in place of the last ones
        id: post
        env:
          TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARK: <!-- recbench -->
        run: |
          issues() {
            curl --silent --show-error --fail-with-body --header "Authorization: Bearer $TOKEN" \
              "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/issues/$1" "${@:2}"
          }
          own='first(.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id)'
          method=POST path="$NUMBER/comments"
          for ((page = 1; ; page++)); do
            comments=$(issues "$NUMBER/comments?per_page=100&page=$page")
            id=$(jq "$own" <<<"$comments")
            if [[ -n "$id" ]]; then
              method=PATCH path="comments/$id"
              break
            fi
            (($(jq length <<<"$comments") == 100)) || break
          done
          # A comment holds 65,536 characters.
          cut='if length > 60000 then .[:60000] + "\n\nThe rest is in the summary of the job." else . end'
          jq --null-input --rawfile text verdicts.md "{body: (env.MARK + \"\n\" + (\$text | $cut))}" |
            issues "$path" --request "$method" --header "Content-Type: application/json" --data-binary @- >/dev/null
