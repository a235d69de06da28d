# Writes a synthetic cohort, and coxph's fits to its tmerge rows. Run it in this directory.
library(survival)
library(lme4)
set.seed(1)
n <- 120
patients <- data.frame(
  id = 1:n, entry = round(runif(n, 0, 2) * (runif(n) < 0.6) * 4) / 4, severe = rbinom(n, 1, 0.5),
  sex = rbinom(n, 1, 0.5), site = sample(12, n, TRUE), start = sample(24, n, TRUE) / 4
)
patients$time <- patients$entry + pmin(ceiling(rexp(n, 0.25) * 4) / 4, 5)
patients$status <- sample(0:2, n, TRUE, c(0.2, 0.4, 0.4))
# Quarterly times give tied events, and events at the time of a visit or a change.
changes <- data.frame(id = rep(1:n, each = 3), time = 0, infected = rbinom(3 * n, 1, 0.5))
changes$time <- as.vector(replicate(n, c(0, sort(sample(20, 2)) / 4)))
visits <- merge(patients, data.frame(offset = seq(0, 5, 0.75)))
visits <- transform(subset(visits, entry + offset <= time), time = entry + offset)
visits <- visits[order(visits$id, visits$time), c("id", "time")]
draw_marker <- function(mean, sd, missing) {
  value <- rnorm(n, mean, sd)[visits$id] + rnorm(n, -sd / 5, sd / 5)[visits$id] * visits$time
  ifelse(runif(nrow(visits)) < missing, NA, round(value + rnorm(nrow(visits), 0, sd / 3), 1))
}
visits <- transform(visits, fev1 = draw_marker(80, 15, 0.15), bmi = draw_marker(21, 3, 0.3))
visits <- subset(visits, !is.na(fev1) | !is.na(bmi))
for (name in c("patients", "visits", "changes")) {
  write.csv(get(name), paste0(name, ".csv"), row.names = FALSE, quote = FALSE, na = "")
}

rows <- tmerge(patients[c("id", "severe", "sex", "site", "start")], patients, id,
  tstart = entry, tstop = time, cause = event(time, status)
)
rows <- tmerge(rows, changes, id, infected = tdc(time, infected))
rows <- tmerge(rows, visits, id, last_fev1 = tdc(time, fev1), last_bmi = tdc(time, bmi))
rows <- survSplit(Surv(tstart, tstop, cause) ~ ., transform(data.frame(rows), cause = factor(cause)),
  cut = 1:28 / 4
)
rows <- transform(rows, time = tstop, severe_time = severe * tstop, started = tstop > start)
visits$infected <- mapply(
  function(id, time) tail(changes$infected[changes$id == id & changes$time <= time], 1),
  visits$id, visits$time
)
for (marker in c("fev1", "bmi")) {
  mixed <- lmer(reformulate("time + infected + (time | id)", marker), visits,
    control = lmerControl(optimizer = "bobyqa")
  )
  rows[[paste0("fitted_", marker)]] <- predict(mixed, rows, allow.new.levels = TRUE)
  measured <- visits[!is.na(visits[[marker]]), ]
  first <- measured[match(rows$id, measured$id), ]
  rows[[paste0("first_", marker)]] <- ifelse(first$time <= rows$tstart, first[[marker]], NA)
}

prefixes <- c(last_value = "last_", separate = "first_", two_stage = "fitted_")
expected <- NULL
for (estimator in names(prefixes)) {
  markers <- paste0(prefixes[estimator], c("fev1", "bmi"))
  terms <- c("infected", "severe", "started", "severe_time", markers, "strata(sex)")
  for (code in 1:2) {
    fit <- coxph(reformulate(terms, "Surv(tstart, tstop, cause == code)"), rows, cluster = site)
    expected <- rbind(expected, data.frame(
      estimator, cause = code, term = names(coef(fit)), estimate = coef(fit),
      se = sqrt(diag(fit$naive.var)), cluster_se = sqrt(diag(fit$var)), loglik = fit$loglik[2]
    ))
  }
}
write.csv(expected, "expected.csv", row.names = FALSE, quote = FALSE)
