# Writes recurrent events for the cohort of write_expected.R, and survival's covariate-only,
# Andersen-Gill and landmark fits to it. Run it in this directory.
library(survival)
library(lme4)
set.seed(2)
patients <- read.csv("patients.csv")
visits <- read.csv("visits.csv")
changes <- read.csv("changes.csv")
write_table <- function(table, name) {
  write.csv(table, paste0(name, ".csv"), row.names = FALSE, quote = FALSE)
}

# Quarterly times give ties, events at a change of `infected`, and episodes that outlast follow-up.
recurrences <- do.call(rbind, lapply(patients$id, function(id) {
  durations <- sample(0:2, 8, TRUE) / 4
  end <- patients$entry[id] + cumsum(ceiling(rexp(8, rgamma(1, 2, 2)) * 4) / 4 + durations)
  subset(data.frame(id, time = end - durations, end), time <= patients$time[id])
}))
write_table(recurrences, "recurrences")

expected <- NULL
add_fit <- function(case, fit) {
  naive <- if (is.null(fit$naive.var)) fit$var else fit$naive.var
  expected <<- rbind(expected, data.frame(
    case, term = names(coef(fit)), estimate = coef(fit), se = sqrt(diag(naive)),
    robust_se = sqrt(diag(fit$var)), loglik = fit$loglik[2]
  ))
}

rows <- tmerge(patients[c("id", "severe", "sex", "site")], patients, id,
  tstart = entry, tstop = time, cause = event(time, status)
)
rows <- tmerge(rows, changes, id, infected = tdc(time, infected))
rows <- tmerge(rows, recurrences, id,
  recurrence = event(time), started = cumtdc(time), ended = cumtdc(end)
)
for (code in 1:2) {
  add_fit("cox", coxph(
    Surv(tstart, tstop, cause == code) ~ infected + severe + strata(sex), rows, cluster = id
  ))
}
at_risk <- subset(rows, started == ended)
add_fit("andersen_gill", coxph(
  Surv(tstart, tstop, recurrence) ~ infected + severe + strata(sex), at_risk, cluster = id
))
add_fit("andersen_gill_sites", coxph(
  Surv(tstart, tstop, recurrence) ~ infected, at_risk, cluster = site
))

get_latest <- function(table, column, ids, landmark) {
  known <- table[table$time <= landmark & !is.na(table[[column]]), ]
  known <- known[!duplicated(known$id, fromLast = TRUE), ]
  known[[column]][match(ids, known$id)]
}
mixed <- lmer(fev1 ~ time + (time | id), visits, control = lmerControl(optimizer = "bobyqa"))
predict_fev1 <- function(id, landmark) {
  known <- visits[visits$id == id & visits$time <= landmark & !is.na(visits$fev1), ]
  coefficients <- fixef(mixed)
  if (nrow(known)) {
    z <- cbind(1, known$time)
    d <- VarCorr(mixed)$id[, ]
    variance <- z %*% d %*% t(z) + diag(sigma(mixed)^2, nrow(z))
    coefficients <- coefficients + d %*% t(z) %*% solve(variance, known$fev1 - z %*% coefficients)
  }
  sum(c(1, landmark) * coefficients)
}
stack_landmarks <- function(landmarks, horizon = Inf) {
  do.call(rbind, lapply(landmarks, function(landmark) {
    transform(subset(patients, entry <= landmark & time > landmark),
      landmark = landmark, status = status * (time <= landmark + horizon),
      time = pmin(time, landmark + horizon), severe_landmark = severe * landmark,
      infected = get_latest(changes, "infected", id, landmark),
      fev1 = get_latest(visits, "fev1", id, landmark), bmi = get_latest(visits, "bmi", id, landmark),
      predicted = sapply(id, predict_fev1, landmark)
    )
  }))
}
add_fit("landmark", coxph(
  Surv(time, status > 0) ~ infected + severe + fev1 + bmi, stack_landmarks(1.5), cluster = id
))
add_fit("landmark_predicted", coxph(
  Surv(time, status > 0) ~ severe + predicted, stack_landmarks(1.5), cluster = id
))
stacked <- stack_landmarks(c(0.5, 1.5, 2.5), horizon = 2)
for (code in 1:2) {
  add_fit("landmarks", coxph(
    Surv(time, status == code) ~ infected + severe + severe_landmark + fev1 + strata(landmark, sex),
    stacked, cluster = id
  ))
}
write_table(expected, "comparators")

fit <- coxph(Surv(time, status > 0) ~ infected + fev1 + strata(landmark, sex), stacked)
new_patients <- head(subset(stacked, landmark == 1.5 & !is.na(fev1)), 8)
survival <- summary(survfit(fit, new_patients, se.fit = FALSE), times = 1.5 + c(1, 2))$surv
write_table(
  data.frame(id = rep(new_patients$id, each = 2), horizon = c(1, 2), risk = 1 - survival),
  "landmark_risks"
)
